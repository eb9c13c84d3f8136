/* ovctl explain. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "client/ovctl/commands/commands.h"
#include "client/ovctl/commands/explain_classes.h"
#include "client/ovctl/commands/keys.h"
#include "client/ovctl/commands/op_name.h"
#include "client/ovctl/commands/users.h"
#include "client/ovctl/output/member.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/output/settings.h"
#include "client/ovctl/output/to_json.h"
#include "client/ovctl/remote.h"

/* The shape's keys as text. A key that was given as a range or a list is shown as it was given. */
static json_t *describe_keys(const struct cli *cli, const struct op *op, const json_t *shape)
{
    json_t *keys = json_copy((json_t *)shape);

    for (int i = 0; i < op->attr_count; i++) {
        const char *list = shape_find_list(&op->attrs[i], cli->args + 1, cli->arg_count - 1);
        if (list)
            json_object_set_new(keys, op->attrs[i].name, to_json_text(list));
    }

    char *text = print_to_string(keys);
    json_t *value = to_json_text(text);
    free(text);
    json_decref(keys);
    return value;
}

int explain_shape(struct cli *cli, json_t **answer, struct error *err)
{
    Ovd__Explain explain = OVD__EXPLAIN__INIT;
    json_t *explanation;
    const struct op *op;
    struct call call;
    bool is_new;
    int rc = op_name_find(cli, cli->args[0], &op, &is_new, err);

    if (!rc && !op_is_guard(op))
        rc = keys_example(cli, &call, err);
    if (!rc)
        rc = users_ask_as(cli, &explain, err);
    if (rc)
        return rc;
    explain.op = cli->args[0];
    explain.keys = cli->args + 1;
    explain.n_keys = cli->arg_count - 1;
    explain.device = cli_text(cli, OPTION_DEVICE);
    rc = remote_ask(cli, REQUEST(EXPLAIN, explain, &explain), &explanation, err);
    /* The daemon is the one to check a guard's name and keys. */
    if (op_is_guard(op) && (rc == ERR_INVALID || (is_new && rc == ERR_NOT_FOUND)))
        return ERR_USAGE;
    if (rc)
        return rc;

    if (is_new)
        op_name_warn(op);
    *answer = json_pack("{ss sb s[] si}", "op", op->name, "guard", op_is_guard(op), "classes",
                        "classes_omitted", 0);
    json_object_update(*answer, json_object_get(explanation, "outcome"));
    json_object_update_new(*answer, explanation);
    json_object_del(*answer, "outcome");
    json_object_del(*answer, "kernel_us");
    json_object_set_new(*answer, "keys", describe_keys(cli, op, json_object_get(*answer, "shape")));
    /* A guard's classes are its candidates. */
    if (!op_is_guard(op))
        rc = explain_classes_add(cli, &explain, *answer, err);
    if (rc) {
        json_decref(*answer);
        *answer = NULL;
    }
    return rc;
}

static void print_candidates(const json_t *candidates)
{
    static const struct column COLUMNS[] = {
        {"CANDIDATE", "name"},
        {"STATE", "state"},
        {"REASON", "reason"},
        {"DENIAL", "denial"},
        {"SHAPE CLASS", "keys"},
        {"DETAIL", "detail"},
        {NULL},
    };
    json_t *rows = json_deep_copy(candidates), *row;
    size_t i;

    /* Only a denial's reason says more than the state does. */
    json_array_foreach (rows, i, row) {
        if (strcmp(member_string(row, "state", ""), "denied") != 0)
            json_object_del(row, "reason");
    }
    print_table(rows, COLUMNS);
    json_decref(rows);
}

/* A guard may have hundreds of classes, so only the proof of its latest is shown. */
static void print_proofs(const json_t *candidates, bool is_guard)
{
    json_t *candidate;
    size_t i;

    json_array_foreach (candidates, i, candidate) {
        const json_t *proof = json_object_get(candidate, "proof");
        if (json_is_object(proof) && (!is_guard || i == 0)) {
            print_field("trial", "of %s, at %s", member_string(candidate, "name", ""),
                        member_string(proof, "created", ""));
            print_proof(proof);
            putchar('\n');
        }
    }
}

static void print_route(const json_t *answer)
{
    const char *route = member_string(answer, "route", "declined");
    const char *why = member_string(answer, "route_detail", NULL);

    if (strcmp(route, "declined") != 0)
        print_field("route", "%s%s%s", route, why ? ", because " : "", why ? why : "");
}

/* For a guard, says which of the classes the lines that follow are about. */
static void print_latest_class(const json_t *candidates)
{
    const char *keys = member_string(json_array_get(candidates, 0), "keys", NULL);

    if (keys)
        print_field("latest", "%s", keys);
}

static void print_shape(const json_t *answer)
{
    char *exact = print_to_string(json_object_get(answer, "shape"));
    const char *keys = member_string(answer, "keys", "");

    print_field("op", "%s", member_string(answer, "op", ""));
    print_field("shape", "%s", *keys ? keys : "(any)");
    if (strcmp(keys, exact) != 0 && !member_is_true(answer, "guard"))
        print_field("taken as", "%s", exact);
    free(exact);
}

void explain_print(const json_t *answer)
{
    static const struct column FIELDS[] = {
        {"device", "device"},
        {"rule", "rule", "none, or one with no name"},
        {NULL},
    };

    print_shape(answer);
    print_fields(answer, FIELDS);
    settings_print(json_object_get(answer, "settings"));
    putchar('\n');
    print_candidates(json_object_get(answer, "candidates"));
    putchar('\n');
    print_latest_class(json_object_get(answer, "candidates"));
    print_proofs(json_object_get(answer, "candidates"), member_is_true(answer, "guard"));
    print_outcome("would serve", answer);
    print_route(answer);
    explain_classes_print(answer);
}
