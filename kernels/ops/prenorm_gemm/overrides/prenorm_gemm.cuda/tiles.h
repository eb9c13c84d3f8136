/* The sizes that the planner and the kernels must agree on. */
#pragma once

/* A tile is up to MAX_TILE_M rows of a. One mma takes 16 of them, and makes MMA_N columns. */
#define WARPS 8
#define THREADS (32 * WARPS)
#define MAX_TILE_M 128
#define MMA_N 8

/* A stage of shared memory holds one step of a's rows, then of b's. */
#define STAGE_BYTES(frags_n, tile_k) ((MAX_TILE_M * 2 + MMA_N * 4 * (frags_n)) * (tile_k))

/* A tile's partial result: its rows of out, in whole N fragments, then their sums of squares. */
#define PARTIAL_FLOATS(rows, frags_n) ((rows) * (MMA_N * (frags_n) + 1))

/* reduce_partials' block size, and the loads that each of its threads has in flight. */
#define REDUCE_THREADS 128
#define REDUCE_LOADS 8
