/* Constants that the grouped_gemm planners and kernels share. */
#pragma once

/* The values of GROUPING. Form n is GROUPED_M on the transposed problem. */
#define GROUPED_M 1
#define GROUPED_K 2
#define BATCHED 3
#define MASKED 4

/* The values of SCALING: how a and b are scaled. */
#define UNSCALED 0
#define ROW_SCALED 1
#define BLOCK_SCALED 2

/*
 * A block scale covers this much of k. Except with GROUPED_K, it also covers as many columns of b.
 */
#define SCALE_BLOCK 128
