#include <ovd_override.h>

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    static const char *const OPERANDS[] = {"a", "b", "out"};
    const struct ovd_operand *counts = ovd_operand(problem, "counts");
    const struct ovd_operand *bounds = counts ? counts : ovd_operand(problem, "offs");
    int accumulates = problem->scalars[0].value != 0;

    (void)target;
    if (!bounds || !(counts || accumulates) || bounds->layout.stride[0] != 1 ||
        !bounds->layout.size[0] || ovd_operand(problem, "a")->dtype == OVD_F16) {
        ovd_decline(plan, "needs f32 or bf16, contiguous offs or counts, and an out that it keeps");
        return;
    }

    struct ovd_launch *launch = ovd_launch(plan, "grouped_gemm", 1, 256);
    for (int i = 0; i < 3; i++) {
        const struct ovd_operand *operand = ovd_operand(problem, OPERANDS[i]);
        ovd_pass_tensor(launch, operand);
        ovd_pass_layout(launch, operand);
        ovd_pass_integer(launch, operand->dtype);
    }
    ovd_pass_tensor(launch, bounds);
    ovd_pass_integer(launch, bounds->layout.size[0]);
    ovd_pass_integer(launch, counts != NULL);
    ovd_pass_scalar(launch, problem, "accumulate");
}
