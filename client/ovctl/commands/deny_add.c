/* ovctl deny add. */
#include <stdio.h>

#include "client/ovctl/commands/commands.h"
#include "client/ovctl/commands/holdings.h"
#include "client/ovctl/commands/users.h"
#include "client/ovctl/output/member.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/output/to_json.h"
#include "client/ovctl/remote.h"

static void warn_of_holders(const json_t *holders)
{
    json_t *client;
    size_t i;

    if (json_array_size(holders))
        print_diagnostic("ovctl: warning: these clients' graphs hold a kernel that the denial "
                         "covers, and keep it until they capture again:");
    json_array_foreach (holders, i, client)
        print_diagnostic("  pid %lld, user %s: %s", member_integer(client, "pid"),
                         member_string(client, "user", ""), member_string(client, "command", "?"));
}

int deny_add(struct cli *cli, json_t **answer, struct error *err)
{
    bool dry_run = cli->options[OPTION_DRY_RUN];
    Ovd__AddDenial add = OVD__ADD_DENIAL__INIT;
    json_t *reply;

    add.override = cli->args[0];
    add.keys = cli->args + 1;
    add.n_keys = cli->arg_count - 1;
    add.note = cli_text(cli, OPTION_NOTE);
    add.by = users_operator();

    int rc = cli_duration(cli, OPTION_FOR, &add.duration_ms, err);
    /* A dry run is a request of its own. An older daemon would ignore a flag, and add the ban. */
    if (!rc)
        rc = remote_ask(cli,
                        dry_run ? REQUEST(PREVIEW_DENIAL, preview_denial, &add)
                                : REQUEST(ADD_DENIAL, add_denial, &add),
                        &reply, err);
    /* Only the daemon knows the override's op, so it is what finds a usage error in the keys. */
    if (rc)
        return rc == ERR_INVALID ? ERR_USAGE : rc;

    print_warning(reply);
    *answer = json_object();
    json_object_update(*answer, json_array_get(json_object_get(reply, "denials"), 0));
    json_object_set(*answer, "warning", json_object_get(reply, "warning"));
    if (dry_run) {
        json_object_set_new(*answer, "dry_run", json_true());
        json_object_set(*answer, "traffic", json_object_get(reply, "traffic"));
    }

    json_t *holders = holdings_split(json_object_get(reply, "holders"));
    warn_of_holders(holders);
    json_object_set_new(*answer, "holders", holders);
    json_decref(reply);
    return 0;
}

static void print_traffic(const json_t *answer)
{
    static const struct column COLUMNS[] = {
        {"CALLS", "calls"}, {"LAST SEEN", "seen"}, {"STOPS", "stops"}, {"SHAPE", "shape"}, {NULL}};
    const char *override = member_string(answer, "override", "");
    json_t *rows = json_array(), *class;
    size_t i;

    json_array_foreach (json_object_get(answer, "traffic"), i, class) {
        json_t *row = to_json_with_brief_shape(class);

        json_object_set_new(row, "stops",
                            json_string(member_is_true(class, "partly") ? "part" : "all"));
        json_array_append_new(rows, row);
    }
    if (json_array_size(rows)) {
        print_line("Nothing was added. It would stop these calls, which %s has served:", override);
        putchar('\n');
        print_table(rows, COLUMNS);
    } else {
        print_line(
            "Nothing was added. It covers no call that %s has served since the daemon started.",
            override);
    }
    json_decref(rows);
}

void deny_print_added(const json_t *answer)
{
    if (member_is_true(answer, "dry_run"))
        print_traffic(answer);
    else
        deny_print_one(answer);
}
