/*
 * Bounds the error of FP8 tensor cores. Hopper's align the terms of a sum to the largest of them,
 * or to the running sum, and keep 14 bits. A correct kernel moves that sum to fp32 after every 128
 * terms.
 */
#pragma once

#include "kernels/ops/grouped_gemm/exact.h"

#define TRUNCATION_FRACTION_BITS 13

/* The hardware aligns a subnormal by its exponent, which is that of the least normal value. */
#define TRUNCATION_LEAST_NORMAL 0x1p-6

/* The bound, in the 2-norm over one row of `part`. */
double truncation_error_bound(const struct exact_inputs *inputs, const struct gemm_piece *part,
                              int64_t row);
