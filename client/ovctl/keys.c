#include "client/ovctl/keys.h"

int keys_example(const struct cli *cli, struct call *call, struct error *err)
{
    const struct op *op;
    int rc = op_find(cli->args[0], &op, err);

    if (!rc)
        rc = shape_example(op, cli->args + 1, cli->arg_count - 1, call, err);
    /* A shape past a limit is well formed, and refused. */
    return rc && rc != ERR_LIMIT ? ERR_USAGE : rc;
}

int keys_scalars(const struct cli *cli, struct call *call, struct error *err)
{
    const struct op *op;

    if (op_find(cli->args[0], &op, err))
        return ERR_USAGE;
    call_init(call, op);
    for (size_t i = 1; i < cli->arg_count; i++) {
        int rc = shape_parse_scalar(call, cli->args[i], err);
        if (rc == ERR_NOT_FOUND)
            return error_set(err, ERR_USAGE,
                             "%s: with --in, the tensors give the shape and keys only set scalars",
                             err->message);
        if (rc)
            return ERR_USAGE;
    }
    return 0;
}
