/*
 * What FP8 tensor cores may lose. Hopper's align the terms of a sum to the largest of them, or to
 * the sum so far, and keep 14 bits. A right kernel moves that sum to fp32 after every 128 terms.
 */
#pragma once

#include "kernels/ops/grouped_gemm/exact.h"

/* A bound on that loss, in the 2-norm over one row of `part`. */
double truncation_doubt(const struct exact_inputs *inputs, const struct gemm_piece *part,
                        int64_t row);
