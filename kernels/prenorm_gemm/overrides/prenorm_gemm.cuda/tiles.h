/* The sizes that the planner and the kernels must agree on. */
#pragma once

/* A tile is up to MOST_ROWS rows of a, 16 to a warp. It is read STEP terms at a time. */
#define WARPS 8
#define THREADS (32 * WARPS)
#define MOST_ROWS (16 * WARPS)
#define STEP 64

/* The columns of out that one mma makes. */
#define SPAN_COLUMNS 8

/* A stage of shared memory holds one step of a's rows, then of b's. */
#define A_BYTES (MOST_ROWS * STEP * 2)
#define STAGE_BYTES(spans) (A_BYTES + SPAN_COLUMNS * STEP * 4 * (spans))

/* The floats of a tile's part: each row's n sums and its sum of squares, in whole fours. */
#define PART_FLOATS(rows, n) (((rows) * ((n) + 1) + 3) / 4 * 4)

/* A thread that adds up parts has this many loads in flight. */
#define ADDER_THREADS 128
#define ADDER_LOADS 8
