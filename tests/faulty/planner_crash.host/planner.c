#include "plan.h"

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    (void)target;
    /* rms_norm has no operand of this name, so the pointer is null. */
    const struct ovd_operand *rows = ovd_operand(problem, has_few_odd_rows(problem) ? "tail" : "x");

    plan_rows(problem, "rms_norm", plan);
    ovd_define(plan, "DTYPE", *(const volatile int32_t *)&rows->dtype);
}
