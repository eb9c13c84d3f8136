/* How far a correct kernel's sums may lie from the exact ones. */
#pragma once

#include "kernels/ops/grouped_gemm/exact.h"

/*
 * The error to allow in the 2-norm over row `i` of the tile, beyond f32's tolerance. `old` has the
 * values that the sums are added to. It is 0 if every sum is exact in any order, and otherwise
 * leaves out the costly part for FP8, which truncation.h gives.
 */
double gemm_error_bound(const struct exact_inputs *inputs, const struct exact_tile *tile, int64_t i,
                        const double *old);
