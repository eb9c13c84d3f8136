/* ovctl clients. */
#include <stdio.h>

#include "base/array.h"
#include "client/ovctl/commands/commands.h"
#include "client/ovctl/commands/holdings.h"
#include "client/ovctl/output/member.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/remote.h"

int clients_list(struct cli *cli, json_t **answer, struct error *err)
{
    json_t *reply;

    int rc = remote_ask(cli, REQUEST(LIST_CLIENTS, list_clients, NOTHING), &reply, err);
    if (rc)
        return rc;

    *answer = holdings_split(json_object_get(reply, "clients"));
    json_decref(reply);
    return 0;
}

static void print_summary(const json_t *clients)
{
    static const struct column COLUMNS[] = {
        {"PID", "pid"},
        {"USER", "user"},
        {"BUFFERS", "buffers"},
        {"LEASES", "leases"},
        {"CAPTURED", "captured"},
        {"NOT SHOWN", "omitted"},
        {"COMMAND", "command", "?"},
        {NULL},
    };
    static const char *const LISTS[] = {"leases", "captured"};
    json_t *rows = json_array(), *client;
    size_t i;

    json_array_foreach (clients, i, client) {
        json_t *row = json_copy(client);

        for (size_t j = 0; j < ARRAY_COUNT(LISTS); j++) {
            size_t count = json_array_size(json_object_get(client, LISTS[j]));
            json_object_set_new(row, LISTS[j], json_integer((json_int_t)count));
        }
        if (!member_integer(row, "omitted"))
            json_object_del(row, "omitted");
        json_array_append_new(rows, row);
    }
    print_table(rows, COLUMNS);
    json_decref(rows);
}

static void add_rows(json_t *rows, const json_t *client, const char *list, const char *kind)
{
    json_t *holding;
    size_t i;

    json_array_foreach (json_object_get(client, list), i, holding) {
        json_t *row = json_pack("{sI ss}", "pid", member_integer(client, "pid"), "kind", kind);

        json_object_update(row, holding);
        json_array_append_new(rows, row);
    }
}

static void print_holdings(const json_t *clients)
{
    static const struct column COLUMNS[] = {
        {"PID", "pid"},
        {"HELD", "kind"},
        {"OVERRIDE", "override"},
        {"SHAPES", "shapes"},
        {"CALLS", "calls"},
        {"CLASS", "keys"},
        {NULL},
    };
    json_t *rows = json_array(), *client;
    size_t i;

    json_array_foreach (clients, i, client) {
        add_rows(rows, client, "leases", "leased");
        add_rows(rows, client, "captured", "captured");
    }
    if (json_array_size(rows)) {
        putchar('\n');
        print_table(rows, COLUMNS);
    }
    json_decref(rows);
}

void clients_print(const json_t *answer)
{
    if (!json_array_size(answer)) {
        print_line("No other clients.");
        return;
    }
    print_summary(answer);
    print_holdings(answer);
}
