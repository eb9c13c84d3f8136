/* ovctl deny rm. */
#include "client/ovctl/commands/commands.h"
#include "client/ovctl/commands/users.h"
#include "client/ovctl/output/member.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/remote.h"

/* The most ids that a daemon takes in one request. */
#define BATCH_IDS 200

static int remove_ids(const struct cli *cli, char **ids, size_t count, json_t *answer,
                      struct error *err)
{
    Ovd__RemoveDenials removal = OVD__REMOVE_DENIALS__INIT;
    json_t *reply = NULL;

    removal.ids = ids;
    removal.n_ids = count;
    removal.by = users_operator();
    removal.note = cli_text(cli, OPTION_NOTE);

    int rc = remote_ask(cli, REQUEST(REMOVE_DENIALS, remove_denials, &removal), &reply, err);
    if (!rc) {
        json_array_extend(json_object_get(answer, "removed"), json_object_get(reply, "denials"));
        json_object_set(answer, "warning", json_object_get(reply, "warning"));
    }
    json_decref(reply);
    return rc;
}

/* Removes the denials that `deny list` shows with the same options, except the policy's bans. */
static int remove_listed(struct cli *cli, json_t *answer, struct error *err)
{
    json_t *listed = NULL, *denial;
    char *ids[BATCH_IDS];
    size_t i, count = 0;
    int rc = deny_list(cli, &listed, err);

    if (!rc && !json_array_size(listed))
        rc = error_set(err, ERR_NOT_FOUND, "there is no %sdenial of '%.80s'",
                       cli->options[OPTION_REASON] ? "such " : "", cli->options[OPTION_OVERRIDE]);
    json_array_foreach (listed, i, denial) {
        if (member_string(denial, "source", NULL))
            json_array_append(json_object_get(answer, "kept"), denial);
        else if (cli->options[OPTION_DRY_RUN])
            json_array_append(json_object_get(answer, "removed"), denial);
        else
            ids[count++] = (char *)member_string(denial, "id", "");
        if (count == BATCH_IDS || (count && i + 1 == json_array_size(listed))) {
            if ((rc = remove_ids(cli, ids, count, answer, err)))
                break;
            count = 0;
        }
    }
    json_decref(listed);
    return rc;
}

int deny_remove(struct cli *cli, json_t **answer, struct error *err)
{
    bool by_override = cli->options[OPTION_OVERRIDE];

    if (by_override == (cli->arg_count > 0))
        return error_set(err, ERR_USAGE, "deny rm %s",
                         by_override ? "takes ids or --override, not both"
                                     : "needs ID... or --override NAME");
    if (!by_override && (cli->options[OPTION_REASON] || cli->options[OPTION_DRY_RUN]))
        return error_set(err, ERR_USAGE, "--reason and --dry-run go with --override");

    json_t *result = json_pack("{s[] sn s[] sb}", "removed", "warning", "kept", "dry_run",
                               cli->options[OPTION_DRY_RUN] != NULL);
    int rc = by_override ? remove_listed(cli, result, err)
                         : remove_ids(cli, cli->args, cli->arg_count, result, err);
    const json_t *kept = json_array_get(json_object_get(result, "kept"), 0);

    print_warning(result);
    if (!rc || json_array_size(json_object_get(result, "removed")))
        *answer = json_incref(result);
    if (!rc && kept)
        rc = error_set(err, ERR_INVALID, "%s is still banned by %s: remove the ban there",
                       member_string(kept, "override", ""), member_string(kept, "added_by", ""));
    json_decref(result);
    return rc;
}

void deny_print_removed(const json_t *answer)
{
    const char *verb = member_is_true(answer, "dry_run") ? "Would remove" : "Removed";
    json_t *denial;
    size_t i;

    json_array_foreach (json_object_get(answer, "removed"), i, denial)
        print_line("%s %s (%s, %s).", verb, member_string(denial, "id", ""),
                   member_string(denial, "override", ""), member_string(denial, "reason", ""));
}
