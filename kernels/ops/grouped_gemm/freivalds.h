/*
 * Freivalds' check of every row of a piece, for the cost of reading its tensors once. With a vector
 * v of random signs, out·v must be close to a·(b·v). Rounding can make a correct row miss by
 * chance, so a miss only makes the row a suspect. In a row that should have a NaN or an infinity,
 * this checks only that there is one.
 */
#pragma once

#include <stdbool.h>

#include "kernels/ops/grouped_gemm/exact.h"

struct freivalds_output {
    int dtype;
    const void *now;
    const void *before; /* out before an accumulating call, or NULL */
};

/* Returns a flag for each of the piece's rows, which the caller frees. NULL if memory is short. */
bool *freivalds_suspects(const struct exact_inputs *inputs, const struct freivalds_output *out,
                         const struct gemm_piece *piece);
