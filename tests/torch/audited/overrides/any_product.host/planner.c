#include <ovd_override.h>

void ovd_make_plan(const struct ovd_problem *problem, const struct ovd_target *target,
                   struct ovd_plan *plan)
{
    static const char *const OPERANDS[] = {"a", "b", "out", "scale_a", "scale_b", "offs", "counts"};
    const struct ovd_operand *a = ovd_operand(problem, "a");
    struct ovd_launch *launch = ovd_launch(plan, "product", 1, 1);

    (void)target;
    for (int i = 0; i < 7; i++) {
        const struct ovd_operand *operand = ovd_operand(problem, OPERANDS[i]);

        ovd_pass_tensor(launch, operand);
        ovd_pass_layout(launch, operand ? operand : a);
        ovd_pass_integer(launch, operand ? operand->dtype : 0);
    }
    ovd_pass_scalar(launch, problem, "accumulate");
}
