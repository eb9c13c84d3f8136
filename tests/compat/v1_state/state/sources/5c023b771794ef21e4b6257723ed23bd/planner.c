#include <ovd_override.h>

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    const struct ovd_operand *x = ovd_operand(problem, "x");
    struct ovd_launch *launch = ovd_launch(plan, "rms_norm", 1, 1);

    (void)target;
    if (x->dtype != OVD_F32 || ovd_operand(problem, "weight") || ovd_operand(problem, "rstd"))
        ovd_decline(plan, "takes only x and y, in f32");
    ovd_define(plan, "N", ovd_columns(&x->layout));
    ovd_pass_tensor(launch, x);
    ovd_pass_tensor(launch, ovd_operand(problem, "y"));
    ovd_pass_integer(launch, ovd_rows(&x->layout));
    ovd_pass_scalar(launch, problem, "eps");
}
