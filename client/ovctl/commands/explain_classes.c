#include "client/ovctl/commands/explain_classes.h"

#include "client/ovctl/commands/keys.h"
#include "client/ovctl/files/list_file.h"
#include "client/ovctl/output/member.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/output/to_json.h"
#include "client/ovctl/remote.h"

/* The most classes to explain, since each may have to wait for a planner. */
#define MAX_CLASSES 32

/* Moves the shape, within its class, to a token count that the keys allow. False if none is. */
static bool bring_within(const struct cli *cli, const struct shape *pattern, struct shape *shape)
{
    const struct op *op = shape->op;
    int tokens = op->token_attr(shape->values);
    const char *list = shape_find_list(&op->attrs[tokens], cli->args + 1, cli->arg_count - 1);
    struct value_range class = shape_class_counts(shape), item;
    struct error already_checked;

    if (!list && range_has(&class, pattern->values[tokens]))
        shape->values[tokens] = pattern->values[tokens];
    while (list && !keys_allow(cli, pattern, shape, tokens)) {
        shape_parse_item(&op->attrs[tokens], &list, &item, &already_checked);
        item.max = item.max < class.max ? item.max : class.max;
        if (range_has(&item, range_last(&item)) && range_has(&class, range_last(&item)))
            shape->values[tokens] = range_last(&item);
    }
    for (int i = 0; i < op->attr_count; i++) {
        if (!keys_allow(cli, pattern, shape, i))
            return false;
    }
    return true;
}

static int explain_class(const struct cli *cli, const Ovd__Explain *base, const json_t *known,
                         const struct shape *shape, json_t *classes, struct error *err)
{
    struct keys_question question;
    Ovd__Explain *message = keys_question(&question, shape, base);
    json_t *reply = NULL;
    int rc = remote_ask(cli, REQUEST(EXPLAIN, explain, message), &reply, err);

    if (!rc) {
        json_t *row =
            json_pack("{ss so sO sO}", "op", shape->op->name, "shape", to_json_shape(shape), "keys",
                      json_object_get(known, "keys"), "calls", json_object_get(known, "calls"));
        json_object_update(row, json_object_get(reply, "outcome"));
        json_object_del(row, "kernel_us");
        json_array_append_new(classes, row);
    }
    json_decref(reply);
    return rc;
}

int explain_classes_add(const struct cli *cli, const Ovd__Explain *base, json_t *answer,
                        struct error *err)
{
    json_t *activity = NULL, *classes = json_array(), *known;
    json_int_t omitted = 0;
    struct shape pattern, shape;
    struct call call;
    size_t i;
    int rc = keys_pattern(cli, &pattern, &call, err);

    if (!rc)
        rc = remote_activity(cli, &activity, err);
    json_array_foreach (activity, i, known) {
        json_t *moved;

        if (rc ||
            !list_file_parse_shape(member_string(known, "op", ""),
                                   json_object_get(known, "example"), &shape) ||
            shape.op != pattern.op || !bring_within(cli, &pattern, &shape))
            continue;
        moved = to_json_shape(&shape);
        if (json_array_size(classes) == MAX_CLASSES)
            omitted++;
        else if (list_file_parse_shape(pattern.op->name, moved, &shape))
            rc = explain_class(cli, base, known, &shape, classes, err);
        json_decref(moved);
    }
    json_object_set_new(answer, "classes", classes);
    json_object_set_new(answer, "classes_omitted", json_integer(omitted));
    json_decref(activity);
    return rc;
}

void explain_classes_print(const json_t *answer)
{
    static const struct column COLUMNS[] = {
        {"CALLS", "calls"},
        {"WOULD SERVE", "served_by"},
        {"REASON", "reason"},
        {"RULE", "rule"},
        {"DENIAL", "denial"},
        {"SHAPE CLASS", "shape"},
        {NULL},
    };
    const json_t *classes = json_object_get(answer, "classes");
    json_t *rows = json_array(), *class;
    bool has_others = false;
    size_t i;

    json_array_foreach (classes, i, class) {
        has_others |=
            !json_equal(json_object_get(class, "shape"), json_object_get(answer, "shape"));
        json_array_append_new(rows, to_json_with_brief_shape(class));
    }
    if (has_others) {
        putchar('\n');
        print_line("Classes with these keys that the daemon has met, the latest first:");
        print_table(rows, COLUMNS);
    }
    if (member_integer(answer, "classes_omitted"))
        print_line("There are %lld more: give more keys.",
                   member_integer(answer, "classes_omitted"));
    json_decref(rows);
}
