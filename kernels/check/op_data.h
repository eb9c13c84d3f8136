/* The tensors of one call in this process's own memory, for checking a result. */
#pragma once

#include "kernels/contract/call.h"

/* Starts as zeros. All are by operand, and the first two point at its first element. */
struct op_data {
    void *now[OVD_MAX_OPERANDS];    /* the caller's */
    void *before[OVD_MAX_OPERANDS]; /* for an output that is updated: as it was before the run */
    /* May be NULL. A flag for each row that a check which samples must not leave out. */
    const uint8_t *suspects[OVD_MAX_OPERANDS];
};

/* Fills the inputs, and the outputs that are updated, with ordinary values. */
void op_data_generate(const struct op *op, const struct ovd_problem *problem,
                      const struct op_data *data, uint64_t seed);

/*
 * An input as the call found it. One that was written over is in its output's `before`.
 * Inline because libovd links the ops, and must not link op_data.c, whose allocation can abort.
 */
static inline const void *op_data_input(const struct ovd_problem *problem,
                                        const struct op_data *data, int index)
{
    int output = call_replaced_by(problem, index);

    return output < 0 ? data->now[index] : data->before[output];
}

/* Makes the `before` copies, which op_data_forget frees. */
void op_data_remember(const struct op *op, const struct ovd_problem *problem, struct op_data *data);
void op_data_forget(struct op_data *data);
