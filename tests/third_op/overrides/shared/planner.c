#include <ovd_override.h>

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    const struct ovd_operand *x = ovd_operand(problem, "x"), *y = ovd_operand(problem, "y");

    (void)target;
    if (y->dtype != OVD_F32) {
        ovd_decline(plan, "it takes only f32");
        return;
    }

    /* One block, as a block that had to wait for another would spin for its full time again. */
    struct ovd_launch *launch = ovd_launch(plan, "axpy", 1, 1);
    ovd_pass_tensor(launch, x);
    ovd_pass_tensor(launch, y);
    ovd_pass_integer(launch, y->layout.size[0]);
    ovd_pass_integer(launch, x->layout.stride[0]);
    ovd_pass_integer(launch, y->layout.stride[0]);
    ovd_pass_scalar(launch, problem, "alpha");
}
