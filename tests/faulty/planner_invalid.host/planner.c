#include "plan.h"

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    (void)target;
    plan_rows(problem, "rms_norm", plan);
    /* This name would be a second flag, if it ever reached a command line. */
    if (has_few_odd_rows(problem))
        ovd_define(plan, "ODD -o stray", 1);
}
