/* Generates offs or counts. Each round has a pattern of groups that kernels get wrong. */
#pragma once

#include <stdbool.h>

#include "kernels/ops/grouped_gemm/pieces.h"

/* The rounds that cover every designed pattern. Later rounds draw theirs from the seed. */
#define GEMM_PATTERN_ROUNDS 32

/* Sets one bound for each group. Some rounds have bounds that a kernel must clamp. */
void gemm_pattern_bounds(const struct gemm *gemm, unsigned round, uint64_t seed, int *bounds);

/* Whether all of a group's inputs are NaN in this round, which must not reach its neighbours. */
bool gemm_pattern_has_nan(unsigned round, int64_t group);
