#include "plan.h"

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    const struct ovd_operand *y = ovd_operand(problem, "y");
    struct ovd_problem packed = *problem;

    (void)target;
    if (y->layout.rank != 2 || y->layout.size[0] < 2) {
        ovd_decline(plan, "needs a matrix with two rows or more");
        return;
    }
    packed.operands[y->index].layout.stride[0] = ovd_columns(&y->layout);
    plan_rows(&packed, "rms_norm", plan);
    ovd_define(plan, "Y_STRIDE", y->layout.stride[0]);
}
