/* Sees each call's shapes, but not its data. It declines the call, or says how to run it. */
#include "rows.h"

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    const struct ovd_operand *x = ovd_operand(problem, "x"), *y = ovd_operand(problem, "y");
    const struct ovd_operand *weight = ovd_operand(problem, "weight");
    const struct ovd_operand *rstd = ovd_operand(problem, "rstd");
    int64_t rows = ovd_rows(&x->layout);
    int64_t n = ovd_columns(&x->layout);

    /* Decline all that the kernel cannot do. The next override, or the reference, then serves. */
    (void)target;
    if (rows == 0 || n == 0) {
        ovd_decline(plan, "the tensors are empty");
        return;
    }
    if (row_stride(x) < 0 || row_stride(y) < 0 || has_gaps(weight) || has_gaps(rstd)) {
        ovd_decline(plan, "it takes only evenly spaced rows with no gaps in them");
        return;
    }

    /* Each set of definitions is compiled separately, so sizes go as arguments. */
    ovd_define(plan, "DTYPE", x->dtype);
    ovd_define(plan, "WEIGHT", weight ? weight->dtype : 0);
    ovd_define(plan, "OUT_DTYPE", y->dtype);
    ovd_define(plan, "ROUND", ovd_scalar(problem, "round_before_weight") != 0);

    /* The kernel's arguments, in order. */
    struct ovd_launch *launch = ovd_launch(plan, "rms_norm", 1, 1);
    ovd_pass_tensor(launch, x);
    ovd_pass_tensor(launch, weight);
    ovd_pass_tensor(launch, y);
    ovd_pass_tensor(launch, rstd);
    ovd_pass_integer(launch, rows);
    ovd_pass_integer(launch, n);
    ovd_pass_integer(launch, row_stride(x));
    ovd_pass_integer(launch, row_stride(y));
    ovd_pass_scalar(launch, problem, "eps");
    ovd_pass_scalar(launch, problem, "weight_offset");
}
