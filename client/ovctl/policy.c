/* ovctl policy check and reload. */
#include <string.h>

#include "client/ovctl/commands.h"
#include "client/ovctl/handover.h"
#include "client/ovctl/offline.h"
#include "client/ovctl/print.h"
#include "client/ovctl/remote.h"
#include "client/ovctl/view.h"

static int judge(json_t *policy, struct error *err)
{
    const char *error = view_string(policy, "error", NULL), *path = view_string(policy, "path", "");

    json_object_set_new(policy, "ok", json_boolean(!error));
    if (!error)
        return 0;

    int code = strncmp(error, path, strlen(path)) == 0 ? ERR_IN_FILE : ERR_INVALID;
    return error_set(err, code, "%s", error);
}

static void add_changes(const struct cli *cli, const struct handover *handover, json_t *report)
{
    json_t *changes;
    struct error err;

    if (handover_compare(cli, handover, json_object_get(report, "answers"), &changes, &err)) {
        print_diagnostic("ovctl: warning: cannot tell which shapes would change hands: %s",
                         err.message);
    } else {
        json_object_set(report, "changes", changes);
        json_object_set_new(report, "compared", json_integer((json_int_t)handover->count));
    }
    json_decref(changes);
}

int policy_check(struct cli *cli, json_t **answer, struct error *err)
{
    Ovd__OfflineRequest request = OVD__OFFLINE_REQUEST__INIT;
    Ovd__CheckPolicy check = OVD__CHECK_POLICY__INIT;
    struct handover handover = {0};
    json_t *report = NULL;

    if (!cli->folder_count)
        handover_begin(cli, &handover);
    check.path = cli->args[0];
    check.questions = handover.questions;
    check.n_questions = handover.count;
    request.body_case = OVD__OFFLINE_REQUEST__BODY_CHECK_POLICY;
    request.check_policy = &check;
    int rc = offline_ask_like_daemon(cli, &request, "policy", &report, err);
    if (!rc && handover.activity)
        add_changes(cli, &handover, report);
    json_object_del(report, "answers");
    *answer = json_pack("{so so si s[] sn si}", "path", view_text(cli->args[0]), "error",
                        view_text(rc ? err->message : NULL), "rules", 0, "warnings", "changes",
                        "compared", 0);
    json_object_update_new(*answer, report);
    handover_clear(&handover);
    return judge(*answer, err);
}

int policy_reload(struct cli *cli, json_t **answer, struct error *err)
{
    Ovd__Request request = OVD__REQUEST__INIT;

    request.body_case = OVD__REQUEST__BODY_RELOAD_POLICY;
    request.reload_policy = &(Ovd__Empty)OVD__EMPTY__INIT;
    int rc = remote_ask(cli, &request, "policy", answer, err);
    return rc ? rc : judge(*answer, err);
}

static void print_if_valid(const json_t *policy, const char *verdict)
{
    long long rules = view_integer(policy, "rules");

    if (json_is_true(json_object_get(policy, "ok")))
        print_line("%s is %s, with %lld rule%s.", view_string(policy, "path", "The shipped policy"),
                   verdict, rules, rules == 1 ? "" : "s");
}

void policy_print_check(const json_t *answer)
{
    json_t *warning;
    size_t i;

    json_array_foreach (json_object_get(answer, "warnings"), i, warning)
        print_diagnostic("%s", json_string_value(warning));
    print_if_valid(answer, "valid");
    if (view_integer(answer, "compared"))
        handover_print(json_object_get(answer, "changes"), view_integer(answer, "compared"));
}

void policy_print_reload(const json_t *answer)
{
    print_if_valid(answer, "in force");
}
