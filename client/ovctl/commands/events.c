/* ovctl events. */
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/alloc.h"
#include "client/ovctl/commands/commands.h"
#include "client/ovctl/offline.h"
#include "client/ovctl/output/member.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/remote.h"

#define FOLLOW_INTERVAL_MS 250

static int fetch(const struct cli *cli, ovd_client *client, Ovd__ListEvents *query, json_t **events,
                 struct error *err)
{
    json_t *reply = NULL, *event;
    size_t i;
    int rc = remote_call(cli, client, REQUEST(LIST_EVENTS, list_events, query), &reply, err);

    *events = member_take(reply, "events");
    json_array_foreach (*events, i, event)
        query->after = (uint64_t)member_integer(event, "serial");
    return rc;
}

static void print_event(const json_t *event)
{
    char *lead = alloc_format("%s  %-16s  ", member_string(event, "created", ""),
                              member_string(event, "kind", ""));

    print_item(lead, "%s", member_string(event, "message", ""));
    free(lead);
}

static void print_as_they_come(const struct cli *cli, const json_t *events)
{
    json_t *event;
    size_t i;

    json_array_foreach (events, i, event) {
        if (cli->options[OPTION_JSON]) {
            json_dumpf(event, stdout, 0);
            putchar('\n');
        } else {
            print_event(event);
        }
    }
}

/*
 * Prints events until stdout's reader leaves, which poll reports even with no events requested. If
 * the daemon restarts, libovd reconnects.
 */
static int follow(const struct cli *cli, ovd_client *client, struct error *err)
{
    Ovd__ListEvents query = OVD__LIST_EVENTS__INIT;
    bool lost = false;

    do {
        json_t *events;
        int rc = fetch(cli, client, &query, &events, err);

        if (rc && rc != ERR_NO_DAEMON && rc != ERR_DISCONNECTED && rc != ERR_TIMEOUT)
            return rc;
        if (rc && !lost)
            print_diagnostic("ovctl: waiting for the daemon: %s", err->message);
        lost = rc != 0;
        print_as_they_come(cli, events);
        json_decref(events);
    } while (fflush(stdout) == 0 &&
             poll(&(struct pollfd){STDOUT_FILENO}, 1, FOLLOW_INTERVAL_MS) <= 0);
    return 0;
}

static int read_folder(const struct cli *cli, json_t **events, struct error *err)
{
    json_t *reply = NULL;

    if (cli->options[OPTION_FOLLOW])
        return error_set(err, ERR_USAGE, "--follow needs a daemon, so not with --state");

    int rc =
        offline_ask(cli, OFFLINE_REQUEST(LIST_EVENTS, list_events, NOTHING), "events", &reply, err);
    *events = member_take(reply, "events");
    return rc;
}

int events_list(struct cli *cli, json_t **answer, struct error *err)
{
    if (cli->options[OPTION_STATE])
        return read_folder(cli, answer, err);

    ovd_client *client = NULL;
    int rc = remote_connect(cli, &client, err);

    if (!rc && cli->options[OPTION_FOLLOW])
        rc = follow(cli, client, err);
    else if (!rc)
        rc = fetch(cli, client, &(Ovd__ListEvents)OVD__LIST_EVENTS__INIT, answer, err);
    ovd_close(client);
    return rc;
}

void events_print(const json_t *answer)
{
    json_t *event;
    size_t i;

    json_array_foreach (answer, i, event)
        print_event(event);
}
