/* What the planners and the kernels must agree on. */
#pragma once

/* What the groups divide. Form n is BY_ROWS on the transposed problem. */
#define BY_ROWS 1
#define BY_DEPTH 2
#define BY_BATCH 3
#define BY_COUNT 4

/* How a and b are scaled. */
#define UNSCALED 0
#define ROW_SCALED 1
#define BLOCK_SCALED 2

/* The terms that share a block's scale. So do as many columns of b, except with BY_DEPTH. */
#define SCALE_BLOCK 128
