// Constants and types for the whole kernel. The planner defines:
//
//   DTYPE, OUT_DTYPE, ACCUMULATE
//   GROUPING               what the groups divide: see constants.h
//   SCALING                see constants.h; UNSCALED unless DTYPE is e4m3
//   A_K_MAJOR, B_K_MAJOR   whether the operand is contiguous along k
//   TMA_STORE              whether TMA can write the output
//   CLUSTER                the blocks with adjacent tiles along n, which share a by multicast
#pragma once

#include <ovd_override.h>

#include "groups.cuh"
#include "round.cuh"
#include "tiles.h"

using i64 = long long;
using u64 = unsigned long long;

constexpr bool FP8 = DTYPE == OVD_E4M3;

// A step of the main loop covers TILE_K, which is one 128-byte line. A chunk is 16 bytes.
constexpr int ELEMENT_BYTES = FP8 ? 1 : 2;
constexpr int TILE_K = LINE_BYTES / ELEMENT_BYTES, CHUNK = 16 / ELEMENT_BYTES;

// The consumer warpgroups split a tile by columns, or in FP8 by subtiles of rows.
constexpr int WARPGROUP_COLUMNS = TILE_N / CONSUMERS,
              WARPGROUP_SUBTILES = MAX_TILE_M / SUBTILE_LINES / CONSUMERS;

// wgmma multiplies a tile's rows in multiples of this.
constexpr int HEIGHT_STEP = FP8 ? SUBTILE_LINES : 16;

// A warpgroup writes its accumulators in epilogue tiles, each the size of a subtile.
constexpr int LINE_COLUMNS = LINE_BYTES / OUT_BYTES;
constexpr int EPI_TILE_N = FP8 ? LINE_COLUMNS : WARPGROUP_COLUMNS;
constexpr int EPI_TILE_M = SUBTILE_BYTES / (EPI_TILE_N * OUT_BYTES);
constexpr int EPI_TILES = MAX_TILE_M * WARPGROUP_COLUMNS * OUT_BYTES / SUBTILE_BYTES;

// A TMA box must start on a 16-byte boundary, and a group need not. So a tile may start up to seven
// rows early, and skip those rows when it stores.
constexpr bool ROWS_START_EARLY = GROUPING == GROUPED_M && !A_K_MAJOR;

// For the same reason it may start up to 15 elements early along k. mask_k.cuh zeroes those.
constexpr bool K_STARTS_EARLY = GROUPING == GROUPED_K && SCALING == ROW_SCALED;

static_assert(FP8 ? SCALING != UNSCALED && A_K_MAJOR && B_K_MAJOR
                  : SCALING == UNSCALED && (DTYPE == OVD_F16 || DTYPE == OVD_BF16));
static_assert(OUT_DTYPE == OVD_F32 || (OUT_DTYPE == (FP8 ? OVD_BF16 : DTYPE) && !ACCUMULATE));
static_assert(FP8 || GROUPING != GROUPED_K || !(A_K_MAJOR || B_K_MAJOR),
              "TMA clips only whole lines");
static_assert(!(TMA_STORE && ROWS_START_EARLY), "TMA clips only a box's last lines");
static_assert(WARPGROUP_COLUMNS == SUBTILE_LINES && TILE_K == (FP8 ? SCALE_BLOCK : SUBTILE_LINES));

struct alignas(16) Tile {
    int group;
    int row, rows; // no rows means that the block has no more tiles
    int column;
    int k_start, k_count;
    int skipped_rows;
    int sole_reader_of_b; // whether no other tile reads this part of b

    __device__ int early_k() const
    {
        return K_STARTS_EARLY && k_count ? k_start % unsigned(CHUNK) : 0;
    }

    // A tile with an empty range of k takes one step, over zeros.
    __device__ int steps() const
    {
        return max((early_k() + k_count + TILE_K - 1) / TILE_K, 1);
    }
};

__device__ inline unsigned divide_up(unsigned a, unsigned b)
{
    return (a + b - 1) / b;
}

// Tells the compiler that a value is the same across the warp.
__device__ inline int uniform(int value)
{
    return __shfl_sync(ALL_LANES, value, 0);
}

__device__ inline unsigned rank_in_cluster()
{
    return blockIdx.x % CLUSTER;
}
