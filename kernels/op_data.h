/* The tensors of one call in this process's own memory, for checking a result. */
#pragma once

#include "kernels/op.h"

/* Starts as zeros. Both are by operand, and point at its first element. */
struct op_data {
    void *now[OVD_MAX_OPERANDS];    /* the caller's */
    void *before[OVD_MAX_OPERANDS]; /* for an output that is updated: as it was before the run */
};

/* Makes the `before` copies, which op_data_forget frees. */
void op_data_remember(const struct op *op, const struct ovd_problem *problem, struct op_data *data);
void op_data_forget(struct op_data *data);
