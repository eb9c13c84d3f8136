/* The groups of an ordinary generated call: a mix of empty, tiny, ordinary and large ones. */
#pragma once

#include "kernels/ops/grouped_gemm/pieces.h"

/*
 * The most tokens that an ordinary call leaves past the last offset, where they are NaN. That is
 * several tiles. It also fits at the end of a trial's aliased input, where rows share no memory.
 */
#define GEMM_FEW_UNUSED 600

/* Sets offs or counts. */
void gemm_mixed_groups(const struct gemm *gemm, uint64_t seed, int *bounds);
