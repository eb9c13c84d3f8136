/* The sizes that the planner and the kernels must agree on. */
#pragma once

/* A tile is up to MOST_ROWS rows of a. One mma takes 16 of them, and makes a span of 8 columns. */
#define WARPS 8
#define THREADS (32 * WARPS)
#define MOST_ROWS 128
#define SPAN_COLUMNS 8

/* A stage of shared memory holds one step of a's rows, then of b's. */
#define STAGE_BYTES(spans, step) ((MOST_ROWS * 2 + SPAN_COLUMNS * 4 * (spans)) * (step))

/* A part of a tile's result: its rows of out in whole spans, then their sums of squares. */
#define PART_FLOATS(rows, spans) ((rows) * (SPAN_COLUMNS * (spans) + 1))

/* A thread that adds up parts has this many loads in flight. */
#define ADDER_THREADS 128
#define ADDER_LOADS 8
