// The planner's definitions, and the types that the kernel's parts share.
//
//   DTYPE, OUT_DTYPE, ACCUMULATE
//   DIVISION         one of terms.h's BY_ values
//   SCALING          one of terms.h's ways, and UNSCALED unless DTYPE is e4m3
//   A_DEEP, B_DEEP   whether the operand's neighbours in memory lie along the depth
//   OUT_MAPPED       whether TMA can write the output
//   CLUSTER          the blocks whose tiles lie side by side, and share their rows of a
#pragma once

#include <ovd_override.h>

#include "groups.cuh"
#include "round.cuh"
#include "tiles.h"

using i64 = long long;
using u64 = unsigned long long;

constexpr bool FP8 = DTYPE == OVD_E4M3;

// A step is one line deep. A chunk is the elements in 16 bytes.
constexpr int ELEMENT_BYTES = FP8 ? 1 : 2;
constexpr int STEP = LINE_BYTES / ELEMENT_BYTES, CHUNK = 16 / ELEMENT_BYTES;

// The teams share out a tile's columns, or in FP8 its panels of rows.
constexpr int TEAM_COLUMNS = TILE_COLUMNS / TEAMS, TEAM_PANELS = MOST_ROWS / PANEL_LINES / TEAMS;

// wgmma multiplies a tile's rows in multiples of this.
constexpr int HEIGHT_STEP = FP8 ? PANEL_LINES : 16;

// A team's sums leave in slabs, each of which fills a panel.
constexpr int LINE_COLUMNS = LINE_BYTES / OUT_BYTES;
constexpr int SLAB_COLUMNS = FP8 ? LINE_COLUMNS : TEAM_COLUMNS;
constexpr int SLAB_ROWS = PANEL_BYTES / (SLAB_COLUMNS * OUT_BYTES);
constexpr int SLABS = MOST_ROWS * TEAM_COLUMNS * OUT_BYTES / PANEL_BYTES;

// A box must start on a 16-byte boundary, and a group need not. So a tile may start up to seven
// rows early, and skip those.
constexpr bool ROWS_START_EARLY = DIVISION == BY_ROWS && !A_DEEP;

// Likewise up to 15 terms early, which are then cleared.
constexpr bool TERMS_START_EARLY = DIVISION == BY_DEPTH && SCALING == ROW_SCALED;

static_assert(FP8 ? SCALING != UNSCALED && A_DEEP && B_DEEP
                  : SCALING == UNSCALED && (DTYPE == OVD_F16 || DTYPE == OVD_BF16));
static_assert(OUT_DTYPE == OVD_F32 || (OUT_DTYPE == (FP8 ? OVD_BF16 : DTYPE) && !ACCUMULATE));
static_assert(FP8 || DIVISION != BY_DEPTH || !(A_DEEP || B_DEEP), "only whole lines are cut off");
static_assert(!(OUT_MAPPED && ROWS_START_EARLY), "only a panel's last lines can be cut off");
static_assert(TEAM_COLUMNS == PANEL_LINES && STEP == (FP8 ? SCALE_BLOCK : PANEL_LINES));

struct alignas(16) Tile {
    int group;
    int row, rows; // none: the block has had all its tiles
    int column;
    int first_term, terms;
    int skipped_rows;
    int alone; // whether no other tile reads this part of b

    __device__ int early_terms() const
    {
        return TERMS_START_EARLY && terms ? first_term % unsigned(CHUNK) : 0;
    }

    // A tile with no terms takes one step, over zeros.
    __device__ int steps() const
    {
        return max((early_terms() + terms + STEP - 1) / STEP, 1);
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
