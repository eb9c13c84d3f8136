/* ovctl policy check and reload. */
#include <string.h>

#include "client/ovctl/commands.h"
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

int policy_check(struct cli *cli, json_t **answer, struct error *err)
{
    Ovd__OfflineRequest request = OVD__OFFLINE_REQUEST__INIT;

    request.body_case = OVD__OFFLINE_REQUEST__BODY_CHECK_POLICY;
    request.check_policy = cli->args[0];
    int rc = offline_ask_like_daemon(cli, &request, "policy", answer, err);
    if (rc)
        *answer = json_pack("{so so si}", "path", view_text(cli->args[0]), "error",
                            view_text(err->message), "rules", 0);
    json_object_del(*answer, "loaded");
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
    print_if_valid(answer, "valid");
}

void policy_print_reload(const json_t *answer)
{
    print_if_valid(answer, "in force");
}
