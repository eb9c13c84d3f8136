#include <ovd_override.h>

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    const struct ovd_operand *x = ovd_operand(problem, "x"), *y = ovd_operand(problem, "y");

    (void)target;
    if (x->dtype != OVD_F32 || x->layout.stride[0] != 1 || y->layout.stride[0] != 1) {
        ovd_decline(plan, "it takes only f32 with strides of 1");
        return;
    }

    struct ovd_launch *launch = ovd_launch(plan, "axpy", 1024, 256);
    ovd_pass_tensor(launch, x);
    ovd_pass_tensor(launch, y);
    ovd_pass_integer(launch, x->layout.size[0]);
    ovd_pass_scalar(launch, problem, "alpha");
}
