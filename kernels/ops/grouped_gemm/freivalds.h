/*
 * A check of every row of a piece for the cost of reading its tensors once. With random signs v,
 * out·v must be close to a·(b·v). Rounding can make a right row miss that by chance, so a miss
 * only makes the row a suspect. Of a row that should have a NaN or an infinity, it sees only that
 * there is one.
 */
#pragma once

#include <stdbool.h>

#include "kernels/ops/grouped_gemm/exact.h"

struct screen_output {
    int dtype;
    const void *now;
    const void *before; /* what it was added to, or NULL */
};

/* One flag for each of the piece's rows. The caller frees them. NULL if memory is short. */
bool *screen_rows(const struct exact_inputs *inputs, const struct screen_output *out,
                  const struct gemm_piece *piece);
