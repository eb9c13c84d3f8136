/* How far a right kernel's sums may lie from the exact ones. */
#pragma once

#include "kernels/ops/prenorm_gemm/exact.h"

/* The error of an fp32 sum of `k` terms, as a share of its largest partial sum. */
double prenorm_drift(int64_t k);

/* Whether TF32 holds every factor of an element of out, and their sum is exact in any order. */
bool prenorm_is_exact(struct prenorm_tensor a, struct prenorm_tensor b, int64_t row,
                      int64_t column);

/* The absolute error to allow in an element of out. Not finite if a correct kernel may overflow. */
double prenorm_error_bound(struct prenorm_tensor a, struct prenorm_tensor b, int64_t row,
                           int64_t column);
