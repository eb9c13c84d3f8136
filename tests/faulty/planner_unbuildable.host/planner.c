/* The linters define the macro. The daemon does not. */
#ifndef SITE_CONFIGURATION
#error "this planner needs SITE_CONFIGURATION"
#endif

#include "plan.h"

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    (void)target;
    plan_rows(problem, "rms_norm", plan);
}
