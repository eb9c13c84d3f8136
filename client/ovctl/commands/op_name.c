#include "client/ovctl/commands/op_name.h"

#include <stdio.h>

#include "client/ovctl/output/member.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/remote.h"

int op_name_find_native(const char *text, const struct op **op, struct error *err)
{
    const struct op *guard;
    struct error ignored;

    if (!op_find(text, op, err))
        return 0;
    if (!guard_name_find_op(text, &guard, &ignored))
        error_format(err, err->code,
                     "%s; a guard runs only in its own job, but `ovctl explain` takes its name",
                     err->message);
    return ERR_USAGE;
}

static bool daemon_has_met(const struct cli *cli, const char *name)
{
    json_t *activity = NULL, *row;
    struct error ignored;
    bool has_met = false;
    size_t i;

    if (!cli->options[OPTION_STATE])
        remote_activity(cli, &activity, &ignored);
    json_array_foreach (activity, i, row)
        has_met |= strcmp(member_string(row, "op", ""), name) == 0;
    json_decref(activity);
    return has_met;
}

int op_name_find(const struct cli *cli, const char *text, const struct op **op, bool *is_new,
                 struct error *err)
{
    const char *name = guard_name_bare(text);

    *is_new = false;
    if (!op_find(text, op, err))
        return 0;
    *is_new = !daemon_has_met(cli, name);

    int rc = *is_new ? guard_name_find_op(text, op, err) : guard_op_find(name, op, err);
    return rc ? ERR_USAGE : 0;
}

char *op_name_format(const struct op *op, char out[OP_NAME_BYTES])
{
    snprintf(out, OP_NAME_BYTES, "%s%s", op_is_guard(op) ? GUARD_NAME_PREFIX : "", op->name);
    return out;
}

void op_name_warn(const struct op *guard)
{
    print_diagnostic("ovctl: warning: no job is known to have used a guard named '%s'",
                     guard->name);
}
