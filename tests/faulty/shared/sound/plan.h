/* The sound part of every faulty planner: contiguous f32, specialised on n, a thread to a row. */
#pragma once

#include <ovd_override.h>

static inline int is_plain(const struct ovd_operand *operand)
{
    if (!operand)
        return 1;

    struct ovd_layout flat = ovd_collapse(&operand->layout, operand->layout.rank);
    return operand->dtype == OVD_F32 && flat.rank <= 1 && flat.stride[0] == flat.rank;
}

/* Plans go wrong for these. Larger classes are spared, though each has an odd edge. */
static inline int has_few_odd_rows(const struct ovd_problem *problem)
{
    int64_t m = ovd_rows(&ovd_operand(problem, "x")->layout);

    return m % 2 && m < 16;
}

static inline void plan_rows(const struct ovd_problem *problem, const char *kernel,
                             struct ovd_plan *plan)
{
    static const char *const OPERANDS[] = {"x", "weight", "y", "rstd"};
    const struct ovd_layout *x = &ovd_operand(problem, "x")->layout;
    struct ovd_launch *launch = ovd_launch(plan, kernel, (uint32_t)ovd_rows(x), 1);

    for (int i = 0; i < 4; i++) {
        const struct ovd_operand *operand = ovd_operand(problem, OPERANDS[i]);
        if (!is_plain(operand) || !ovd_rows(x) || !ovd_columns(x))
            ovd_decline(plan, "needs contiguous f32 tensors that are not empty");
        ovd_pass_tensor(launch, operand);
    }
    if (ovd_scalar(problem, "weight_offset") != 0 ||
        ovd_scalar(problem, "round_before_weight") != 0)
        ovd_decline(plan, "takes neither weight_offset nor round_before_weight");
    ovd_pass_integer(launch, ovd_rows(x));
    ovd_pass_scalar(launch, problem, "eps");
    ovd_define(plan, "N", ovd_columns(x));
}
