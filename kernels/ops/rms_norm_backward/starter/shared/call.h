/* What a planner tells its kernels about a call. */
#pragma once

#include "rows.h"

/* The operands, in the order of problem->operands. One that the caller left out has dtype 0. */
enum { AT_DY, AT_X, AT_RSTD, AT_WEIGHT, AT_DRESIDUAL, AT_DX, AT_DWEIGHT, AT_DBIAS, OPERANDS };

static inline int has_plain_rows(const struct ovd_problem *problem)
{
    for (int i = 0; i < OPERANDS; i++) {
        const struct ovd_operand *operand = &problem->operands[i];
        if (operand->dtype && (i == AT_RSTD ? has_gaps(operand) : row_stride(operand) < 0))
            return 0;
    }
    return 1;
}

/* Each set of definitions is compiled separately, so sizes go as arguments. */
static inline void define_dtypes(const struct ovd_problem *problem, struct ovd_plan *plan)
{
    static const char *const NAMES[] = {"DY_DTYPE",      "X_DTYPE",         "RSTD_DTYPE",
                                        "WEIGHT_DTYPE",  "DRESIDUAL_DTYPE", "DX_DTYPE",
                                        "DWEIGHT_DTYPE", "DBIAS_DTYPE"};

    for (int i = 0; i < OPERANDS; i++)
        ovd_define(plan, NAMES[i], problem->operands[i].dtype);
}

/* Every kernel's first arguments: operands, sizes, strides between rows, and the offset. */
static inline void pass_call(const struct ovd_problem *problem, struct ovd_launch *launch)
{
    static const int WITH_ROWS[] = {AT_DY, AT_X, AT_DRESIDUAL, AT_DX};
    const struct ovd_operand *operands = problem->operands;

    for (int i = 0; i < OPERANDS; i++)
        ovd_pass_tensor(launch, operands[i].dtype ? &operands[i] : NULL);
    ovd_pass_integer(launch, ovd_rows(&operands[AT_X].layout));
    ovd_pass_integer(launch, ovd_columns(&operands[AT_X].layout));
    for (int i = 0; i < 4; i++) {
        const struct ovd_operand *operand = &operands[WITH_ROWS[i]];
        ovd_pass_integer(launch, operand->dtype ? row_stride(operand) : 0);
    }
    ovd_pass_scalar(launch, problem, "weight_offset");
}
