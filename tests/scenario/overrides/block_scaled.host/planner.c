#include <ovd_override.h>

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    static const char *const OPERANDS[] = {"a", "b", "scale_a", "scale_b", "offs", "out"};
    const struct ovd_operand *scale_b = ovd_operand(problem, "scale_b");
    const struct ovd_operand *out = ovd_operand(problem, "out");

    (void)target;
    if (!scale_b || scale_b->layout.rank != 3 || out->layout.rank != 2 || out->dtype != OVD_F32 ||
        ovd_scalar(problem, "accumulate") != 0) {
        ovd_decline(plan, "it takes only form m with block scaling, and overwrites an f32 out");
        return;
    }

    struct ovd_launch *launch = ovd_launch(plan, "grouped_gemm", 64, 64);
    for (int i = 0; i < 6; i++) {
        ovd_pass_tensor(launch, ovd_operand(problem, OPERANDS[i]));
        ovd_pass_layout(launch, ovd_operand(problem, OPERANDS[i]));
    }
}
