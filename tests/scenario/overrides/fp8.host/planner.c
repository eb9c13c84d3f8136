#include <ovd_override.h>

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    static const char *const OPERANDS[] = {"a", "b", "scale_a", "scale_b", "offs", "out"};
    const struct ovd_operand *scale_b = ovd_operand(problem, "scale_b");

    (void)target;
    if (!scale_b || scale_b->layout.rank != 2 || ovd_operand(problem, "b")->layout.rank != 2 ||
        ovd_operand(problem, "out")->dtype != OVD_BF16) {
        ovd_decline(plan, "it takes only form k with block scaling and a bf16 out");
        return;
    }

    struct ovd_launch *launch = ovd_launch(plan, "grouped_gemm", 1, 1);
    for (int i = 0; i < 6; i++) {
        ovd_pass_tensor(launch, ovd_operand(problem, OPERANDS[i]));
        ovd_pass_layout(launch, ovd_operand(problem, OPERANDS[i]));
    }
}
