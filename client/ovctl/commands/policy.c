/* ovctl policy check, show and reload. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/array.h"
#include "base/text.h"
#include "client/ovctl/commands/commands.h"
#include "client/ovctl/commands/policy_diff.h"
#include "client/ovctl/offline.h"
#include "client/ovctl/output/member.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/output/to_json.h"
#include "client/ovctl/remote.h"
#include "proto/frame.h"

static int set_ok_or_fail(json_t *policy, struct error *err)
{
    const char *error = member_string(policy, "error", NULL),
               *path = member_string(policy, "path", "");

    json_object_set_new(policy, "ok", json_boolean(!error));
    if (!error)
        return 0;

    int code = strncmp(error, path, strlen(path)) == 0 ? ERR_IN_FILE : ERR_INVALID;
    return error_set(err, code, "%s", error);
}

static void add_changes(const struct cli *cli, const struct policy_diff *diff, json_t *report)
{
    json_t *changes;
    struct error err;

    if (policy_diff_compare(cli, diff, json_object_get(report, "answers"), &changes, &err)) {
        print_diagnostic("ovctl: warning: cannot tell which shapes would change hands: %s",
                         err.message);
    } else {
        json_object_set(report, "changes", changes);
        json_object_set_new(report, "compared", json_integer((json_int_t)diff->count));
    }
    json_decref(changes);
}

int policy_check(struct cli *cli, json_t **answer, struct error *err)
{
    Ovd__CheckPolicy check = OVD__CHECK_POLICY__INIT;
    struct policy_diff diff = {0};
    json_t *report = NULL;

    if (!cli->folder_count)
        policy_diff_begin(cli, &diff);
    check.path = cli->args[0];
    check.questions = diff.questions;
    check.n_questions = diff.count;
    int rc = offline_ask_like_daemon(cli, OFFLINE_REQUEST(CHECK_POLICY, check_policy, &check),
                                     "policy", &report, err);
    if (!rc && diff.activity)
        add_changes(cli, &diff, report);
    json_object_del(report, "answers");
    *answer = json_pack("{so so si s[] sn si sn si si}", "path", to_json_text(cli->args[0]),
                        "error", to_json_text(rc ? err->message : NULL), "rules", 0, "warnings",
                        "changes", "compared", 0, "hash", "bans", 0, "lifts", 0);
    json_object_update_new(*answer, report);
    policy_diff_clear(&diff);
    return set_ok_or_fail(*answer, err);
}

int policy_reload(struct cli *cli, json_t **answer, struct error *err)
{
    int rc = remote_ask(cli, REQUEST(RELOAD_POLICY, reload_policy, NOTHING), answer, err);
    return rc ? rc : set_ok_or_fail(*answer, err);
}

/* Fetches the policy's text in parts, and starts again if it changes. The caller frees *text. */
static int fetch_text(const struct cli *cli, ovd_client *client, json_t **status, char **text,
                      struct error *err)
{
    Ovd__ShowPolicy query = OVD__SHOW_POLICY__INIT;
    int rc = 0;

    for (bool more = true; more && !rc;) {
        Ovd__Reply *reply = NULL;

        rc = remote_check(control_call(client, REQUEST(SHOW_POLICY, show_policy, &query),
                                       cli->timeout_ms, &reply),
                          err);
        if (!rc &&
            (reply->body_case != OVD__REPLY__BODY_POLICY_TEXT || !reply->policy_text->policy))
            rc = error_set(err, ERR_PROTOCOL, "the reply holds no policy");
        if (!rc && query.offset &&
            strcmp(member_string(*status, "hash", ""), reply->policy_text->policy->hash) != 0) {
            query.offset = 0;
        } else if (!rc) {
            ProtobufCBinaryData part = reply->policy_text->text;

            json_decref(*status);
            *status = to_json_message(&reply->policy_text->policy->base);
            *text = alloc_resize(*text, query.offset + part.len + 1, 1);
            if ((more = part.len > 0))
                memcpy(*text + query.offset, part.data, part.len);
            query.offset += (uint32_t)part.len;
            (*text)[query.offset] = '\0';
        }
        frame_free(reply);
    }
    return rc;
}

int policy_show(struct cli *cli, json_t **answer, struct error *err)
{
    ovd_client *client = NULL;
    json_t *status = NULL;
    char *text = NULL;
    int rc = remote_connect(cli, &client, err);

    if (!rc && !(rc = fetch_text(cli, client, &status, &text, err))) {
        json_object_set_new(status, "text", json_string(text));
        *answer = json_incref(status);
    }
    json_decref(status);
    free(text);
    ovd_close(client);
    return rc;
}

/*
 * The text is printed byte for byte, so that it can be compared with a file. Valid YAML has no
 * control characters that could harm a terminal.
 */
void policy_print_text(const json_t *answer)
{
    if (member_string(answer, "error", NULL))
        print_diagnostic("ovctl: warning: an edit is not in force: %s",
                         member_string(answer, "error", ""));
    fputs(member_string(answer, "text", ""), stdout);
}

char *policy_count_entries(const json_t *policy, char out[POLICY_COUNTS_BYTES])
{
    static const char *const KINDS[][2] = {{"rules", "rule"}, {"bans", "ban"}, {"lifts", "lift"}};

    *out = '\0';
    for (size_t i = 0; i < ARRAY_COUNT(KINDS); i++) {
        long long count = member_integer(policy, KINDS[i][0]);

        if (i == 0 || count)
            text_append(out, POLICY_COUNTS_BYTES, "%s%lld %s", i ? ", " : "", count,
                        KINDS[i][count == 1]);
    }
    return out;
}

static void print_if_valid(const json_t *policy, const char *verdict)
{
    char counts[POLICY_COUNTS_BYTES];
    json_t *warning;
    size_t i;

    if (!member_is_true(policy, "ok"))
        return;
    json_array_foreach (json_object_get(policy, "warnings"), i, warning)
        print_diagnostic("%s", json_string_value(warning));
    print_line("%s is %s, with %s.", member_string(policy, "path", "The shipped policy"), verdict,
               policy_count_entries(policy, counts));
}

void policy_print_check(const json_t *answer)
{
    print_if_valid(answer, "valid");
    if (member_integer(answer, "compared"))
        policy_diff_print(json_object_get(answer, "changes"), member_integer(answer, "compared"));
}

void policy_print_reload(const json_t *answer)
{
    print_if_valid(answer, "in force");
}
