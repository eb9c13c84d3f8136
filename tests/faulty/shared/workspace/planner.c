#include "plan.h"

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    (void)target;
    plan_rows(problem, "rms_norm", plan);
    plan->workspace_bytes = 4 * ovd_rows(&ovd_operand(problem, "x")->layout);
    ovd_pass_workspace(&plan->launches[0], 0);
    ovd_define(plan, "WORKSPACE", 1);
}
