// Which of a tile's sums each warp and lane holds.
#pragma once

#include "config.cuh"

// A warp has SLATS runs of 16 rows, by SPANS runs of 16 columns. The warps' slats alternate, so
// that all of them save work on a tile that is short of rows.
constexpr int SLATS = TILE_M / 16 / WARPS_M, SPANS = TILE_N / 16 / WARPS_N;

static_assert(SLATS * 16 * WARPS_M == TILE_M && SPANS * 16 * WARPS_N == TILE_N);
static_assert(!(WARPS_M & (WARPS_M - 1)) && !(SPANS & (SPANS - 1)));

// For each 16 x 8 block, a lane has two neighbouring columns of row lane / 4, then of 8 rows down.
struct Sums {
    float at[SLATS][2 * SPANS][4];
};

__device__ inline int slat_row(Thread thread, int slat)
{
    return (slat * WARPS_M + thread.warp() / WARPS_N) * 16;
}

__device__ inline int span_column(Thread thread, int span)
{
    return (thread.warp() % WARPS_N * SPANS + span) * 16;
}
