/* Sees each call's shapes, but not its data. It declines the call, or says how to run it. */
#include "call.h"

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    const struct ovd_layout *x = &problem->operands[AT_X].layout;

    /* Decline all that the kernel cannot do. The next override, or the reference, then serves. */
    (void)target;
    if (ovd_rows(x) == 0 || ovd_columns(x) == 0) {
        ovd_decline(plan, "the tensors are empty");
        return;
    }
    if (!has_plain_rows(problem)) {
        ovd_decline(plan, "it takes only evenly spaced rows with no gaps in them");
        return;
    }

    define_dtypes(problem, plan);
    plan->workspace_bytes = 2 * ovd_columns(x) * (int64_t)sizeof(double);

    struct ovd_launch *launch = ovd_launch(plan, "rms_norm_backward", 1, 1);
    pass_call(problem, launch);
    ovd_pass_workspace(launch, 0);
}
