/* The tensors of one call in this process's own memory, for checking a result. */
#pragma once

#include "kernels/contract/call.h"

/* Starts as zeros. Each array is indexed by operand. */
struct op_data {
    void *now[OVD_MAX_OPERANDS];    /* each tensor's first element; the caller owns them */
    void *before[OVD_MAX_OPERANDS]; /* a copy of each updated output, from before the run */
};

/* Fills the inputs, and the outputs that are updated, with ordinary values. */
void op_data_generate(const struct op *op, const struct ovd_problem *problem,
                      const struct op_data *data, uint64_t seed);

/*
 * An input as it was before the run. One that was overwritten in place is in its output's `before`.
 * This is inline because libovd links the ops, and must not link op_data.c, whose allocation can
 * abort.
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
