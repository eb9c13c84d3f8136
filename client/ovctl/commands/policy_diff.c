#include "client/ovctl/commands/policy_diff.h"

#include <stdlib.h>
#include <unistd.h>

#include "base/alloc.h"
#include "client/ovctl/commands/keys.h"
#include "client/ovctl/files/list_file.h"
#include "client/ovctl/output/from_json.h"
#include "client/ovctl/output/member.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/output/to_json.h"
#include "client/ovctl/remote.h"
#include "proto/frame.h"

static void add_case(struct policy_diff *diff, const json_t *activity, const json_t *device)
{
    struct policy_diff_case *item = &diff->cases[diff->count];
    Ovd__PolicyQuestion *question = &item->question;

    if (diff->count == POLICY_DIFF_MAX_SHAPES ||
        !list_file_parse_shape(member_string(activity, "op", ""),
                               json_object_get(activity, "example"), &item->shape))
        return;
    item->activity = activity;
    item->device = device;
    ovd__policy_question__init(question);
    question->op = (char *)item->shape.op->name;
    question->keys = shape_format(&item->shape, item->keys);
    question->backend = (char *)member_string(diff->status, "backend", "");
    question->arch = (char *)member_string(device, "arch", "");
    question->device = (char *)member_string(device, "name", "");
    question->model = (char *)member_string(device, "model", "");
    question->device_number = (uint32_t)member_integer(device, "number");
    question->uid = geteuid();
    diff->questions[diff->count++] = question;
}

void policy_diff_begin(const struct cli *cli, struct policy_diff *diff)
{
    struct cli quick = *cli;
    json_t *activity, *device;
    struct error ignored;
    size_t i, j;

    quick.timeout_ms = REMOTE_QUICK_ANSWER_MS;
    if (remote_status(&quick, &diff->status, &ignored) ||
        remote_activity(cli, &diff->activity, &ignored))
        return;

    json_t *devices = remote_one_of_each_model(diff->status);
    diff->cases = alloc_zeroed(POLICY_DIFF_MAX_SHAPES, sizeof *diff->cases);
    diff->questions = alloc_zeroed(POLICY_DIFF_MAX_SHAPES, sizeof(Ovd__PolicyQuestion *));
    json_array_foreach (diff->activity, i, activity) {
        json_array_foreach (devices, j, device)
            add_case(diff, activity, device);
    }
    json_decref(devices);
}

/*
 * Asks what would serve the shape once all compiles and trials are over: under `suppose`, or under
 * the policy in force if that is NULL.
 */
static int find_choice(const struct cli *cli, ovd_client *client,
                       const struct policy_diff_case *item, Ovd__Supposition *suppose,
                       json_t **choice, struct error *err)
{
    struct keys_question question;
    Ovd__Explain *message =
        keys_question(&question, &item->shape, &(Ovd__Explain)OVD__EXPLAIN__INIT);
    json_t *reply = NULL;

    message->device = (char *)member_string(item->device, "name", "");
    message->eventually = true;
    message->suppose = suppose;
    int rc = remote_call(cli, client, REQUEST(EXPLAIN, explain, message), &reply, err);
    const json_t *outcome = json_object_get(reply, "outcome");
    *choice =
        json_pack("{sO? sO? sO?}", "served_by", json_object_get(outcome, "served_by"), "route",
                  json_object_get(reply, "route"), "rule", json_object_get(outcome, "rule"));
    json_decref(reply);
    return rc;
}

static bool differ(const json_t *before, const json_t *after, const char *key)
{
    return !json_equal(json_object_get(before, key), json_object_get(after, key));
}

static int compare(const struct cli *cli, ovd_client *client, const struct policy_diff_case *item,
                   const json_t *answer, json_t *changes, struct error *err)
{
    json_t *before = NULL, *after = NULL;
    ProtobufCMessage *suppose;
    int rc = from_json_message(answer, &ovd__supposition__descriptor, &suppose, err);

    if (!rc)
        rc = find_choice(cli, client, item, (Ovd__Supposition *)suppose, &after, err);
    if (!rc)
        rc = find_choice(cli, client, item, NULL, &before, err);
    if (!rc && (differ(before, after, "served_by") || differ(before, after, "route")))
        json_array_append_new(
            changes,
            json_pack("{ss so so sO sO sO sO}", "op", item->shape.op->name, "shape",
                      to_json_shape(&item->shape), "keys", to_json_class_keys(&item->shape),
                      "device", json_object_get(item->device, "name"), "calls",
                      json_object_get(item->activity, "calls"), "from", before, "to", after));
    json_decref(before);
    json_decref(after);
    frame_free(suppose);
    return rc;
}

int policy_diff_compare(const struct cli *cli, const struct policy_diff *diff,
                        const json_t *answers, json_t **changes, struct error *err)
{
    ovd_client *client = NULL;
    int rc = remote_connect(cli, &client, err);

    *changes = json_array();
    for (size_t i = 0; !rc && i < diff->count; i++)
        rc = compare(cli, client, &diff->cases[i], json_array_get(answers, i), *changes, err);
    ovd_close(client);
    return rc;
}

void policy_diff_clear(struct policy_diff *diff)
{
    json_decref(diff->status);
    json_decref(diff->activity);
    free(diff->cases);
    free(diff->questions);
}

static json_t *describe_choice(const json_t *choice)
{
    const char *name = member_string(choice, "served_by", ""),
               *route = member_string(choice, "route", "");

    return strcmp(route, "declined") == 0 ? to_json_text(name)
                                          : json_sprintf("%s (%s)", name, route);
}

void policy_diff_print(const json_t *changes, long long compared)
{
    static const struct column COLUMNS[] = {
        {"OP", "op"},       {"FROM", "from"},   {"TO", "to"}, {"BY RULE", "rule", "-"},
        {"CALLS", "calls"}, {"SHAPE", "shape"}, {NULL},
    };
    json_t *rows = json_array(), *change;
    size_t i;

    print_line("Of the daemon's recent shapes, %zu in %lld would change hands.",
               json_array_size(changes), compared);
    json_array_foreach (changes, i, change) {
        json_t *row = to_json_with_brief_shape(change), *after = json_object_get(change, "to");

        json_object_set(row, "rule", json_object_get(after, "rule"));
        json_object_set_new(row, "from", describe_choice(json_object_get(change, "from")));
        json_object_set_new(row, "to", describe_choice(after));
        json_array_append_new(rows, row);
    }
    if (json_array_size(rows)) {
        putchar('\n');
        print_table(rows, COLUMNS);
    }
    json_decref(rows);
}
