// Which of a tile's accumulators each warp and lane holds.
#pragma once

#include "config.cuh"

// A warp has FRAGS_M fragments of 16 rows by FRAGS_N fragments of 16 columns. The warps' M
// fragments are interleaved, so that every warp saves work on a short tile.
constexpr int FRAGS_M = TILE_M / 16 / WARPS_M, FRAGS_N = TILE_N / 16 / WARPS_N;

static_assert(FRAGS_M * 16 * WARPS_M == TILE_M && FRAGS_N * 16 * WARPS_N == TILE_N);
static_assert(!(WARPS_M & (WARPS_M - 1)) && !(FRAGS_N & (FRAGS_N - 1)));

// For each 16 x 8 mma tile, a lane has two adjacent columns of row lane / 4, and of 8 rows on.
struct Accumulators {
    float at[FRAGS_M][2 * FRAGS_N][4];
};

__device__ inline int frag_row(Thread thread, int m_frag)
{
    return (m_frag * WARPS_M + thread.warp() / WARPS_N) * 16;
}

__device__ inline int frag_column(Thread thread, int n_frag)
{
    return (thread.warp() % WARPS_N * FRAGS_N + n_frag) * 16;
}
