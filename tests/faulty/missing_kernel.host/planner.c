#include "plan.h"

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    (void)target;
    plan_rows(problem, has_few_odd_rows(problem) ? "rms_norm_odd" : "rms_norm", plan);
}
