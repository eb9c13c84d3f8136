#include "client/ovctl/commands/keys.h"

int keys_example(const struct cli *cli, struct call *call, struct error *err)
{
    const struct op *op;
    int rc = op_name_find_native(cli->args[0], &op, err);

    if (!rc)
        rc = shape_example(op, cli->args + 1, cli->arg_count - 1, call, err);
    /* A shape that exceeds a limit is refused, but is no usage error. */
    return rc && rc != ERR_LIMIT ? ERR_USAGE : rc;
}

int keys_pattern(const struct cli *cli, struct shape *pattern, struct call *call, struct error *err)
{
    const struct op *op;
    int rc = op_name_find_native(cli->args[0], &op, err);

    if (!rc)
        rc = shape_parse_keys(op, cli->args + 1, cli->arg_count - 1, pattern, call, err);
    return rc ? ERR_USAGE : 0;
}

bool keys_allow(const struct cli *cli, const struct shape *pattern, const struct shape *shape,
                int index)
{
    const struct op_attr *attr = &shape->op->attrs[index];
    const char *list = shape_find_list(attr, cli->args + 1, cli->arg_count - 1);
    bool allowed =
        pattern->values[index] == SHAPE_ANY || pattern->values[index] == shape->values[index];
    struct value_range item;
    struct error ignored;

    while (!allowed && list && !shape_parse_item(attr, &list, &item, &ignored))
        allowed = range_has(&item, shape->values[index]);
    return allowed;
}

int keys_check_agreement(const struct cli *cli, const struct shape *pattern,
                         const struct call *call, struct error *err)
{
    char given[SHAPE_VALUE_BYTES], found[SHAPE_VALUE_BYTES];
    struct shape shape = shape_of(call);

    for (int i = 0; i < call->op->attr_count; i++) {
        const struct op_attr *attr = &call->op->attrs[i];
        const char *list = shape_find_list(attr, cli->args + 1, cli->arg_count - 1);

        if (!keys_allow(cli, pattern, &shape, i))
            return error_set(err, ERR_USAGE,
                             "%s=%.80s: with --in, the tensors give the shape, and they have %s=%s",
                             attr->name,
                             list ? list : shape_format_value(attr, pattern->values[i], given),
                             attr->name, shape_format_value(attr, shape.values[i], found));
    }
    return 0;
}

Ovd__Explain *keys_question(struct keys_question *out, const struct shape *shape,
                            const Ovd__Explain *base)
{
    Ovd__Explain *message = &out->message;

    *message = *base;
    message->op = op_name_format(shape->op, out->op);
    message->n_keys = 0;
    message->keys = out->keys;
    for (char *rest = shape_format(shape, out->text); rest;)
        out->keys[message->n_keys++] = strsep(&rest, " ");
    return message;
}
