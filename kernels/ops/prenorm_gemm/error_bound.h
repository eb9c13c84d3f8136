/* How far a right kernel's sums may lie from the exact ones. */
#pragma once

#include "kernels/ops/prenorm_gemm/exact.h"

/* For a sum of `k` terms in fp32, as a share of the largest value that it passes through. */
double prenorm_drift(int64_t k);

/* For an element of out, as an absolute error. Not finite if a right kernel may overflow. */
double prenorm_doubt(struct prenorm_tensor a, struct prenorm_tensor b, int64_t row, int64_t column);
