/* ovctl override list and new. */
#include "client/ovctl/commands/commands.h"
#include "client/ovctl/offline.h"
#include "client/ovctl/output/member.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/remote.h"

int override_list(struct cli *cli, json_t **answer, struct error *err)
{
    json_t *listing, *problem;
    size_t i;

    int rc = cli->folder_count
                 ? offline_ask(cli, OFFLINE_REQUEST(LIST_OVERRIDES, list_overrides, NOTHING),
                               "overrides", &listing, err)
                 : remote_list_overrides(cli, &listing, err);
    if (rc)
        return rc;

    json_array_foreach (json_object_get(listing, "problems"), i, problem) {
        if (json_is_string(problem))
            print_diagnostic("ovctl: warning: %s", json_string_value(problem));
    }
    *answer = member_take(listing, "overrides");
    return 0;
}

void override_print_list(const json_t *answer)
{
    static const struct column COLUMNS[] = {
        {"NAME", "name"},
        {"OP", "op"},
        {"BACKEND", "backend"},
        {"PRIORITY", "priority"},
        {"FOLDER", "path"},
        {"DESCRIPTION", "description"},
        {NULL},
    };
    json_t *rows = json_deep_copy(answer), *row;
    size_t i;

    json_array_foreach (rows, i, row) {
        if (member_is_true(row, "shipped"))
            json_object_set_new(row, "path", json_string("(shipped)"));
    }
    if (json_array_size(rows))
        print_table(rows, COLUMNS);
    else
        print_line("No overrides.");
    json_decref(rows);
}

int override_new(struct cli *cli, json_t **answer, struct error *err)
{
    Ovd__NewOverride wanted = OVD__NEW_OVERRIDE__INIT;
    json_t *folder;

    wanted.name = cli->args[0];
    wanted.op = cli->args[1];
    wanted.backend = cli_text(cli, OPTION_BACKEND);

    int rc = offline_ask(cli, OFFLINE_REQUEST(NEW_OVERRIDE, new_override, &wanted), "folder",
                         &folder, err);
    if (rc)
        return rc == ERR_INVALID ? ERR_USAGE : rc;
    *answer = json_incref(json_object_get(folder, "override"));
    json_object_set(*answer, "files", json_object_get(folder, "files"));
    json_decref(folder);
    return 0;
}

void override_print_new(const json_t *answer)
{
    static const struct column FILES[] = {{"files", "files"}, {NULL}};

    print_override(answer);
    print_fields(answer, FILES);
    print_field("next", "ovctl override check ./%s", member_string(answer, "name", ""));
}
