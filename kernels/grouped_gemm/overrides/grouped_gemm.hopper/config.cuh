// The planner's definitions, and the types that the kernel's parts share.
//
//   DTYPE, OUT_DTYPE, ACCUMULATE
//   DIVISION         one of terms.h's BY_ values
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

// A step is one line deep. A chunk is the elements in 16 bytes.
constexpr int ELEMENT_BYTES = DTYPE == OVD_E4M3 ? 1 : 2;
constexpr int STEP = LINE_BYTES / ELEMENT_BYTES, CHUNK = 16 / ELEMENT_BYTES;

constexpr int TEAM_COLUMNS = TILE_COLUMNS / TEAMS;

// wgmma multiplies a tile's rows in multiples of this.
constexpr int HEIGHT_STEP = 16;

// The output leaves in slabs: the rows of a team that fill one panel.
constexpr int SLAB_ROWS = PANEL_BYTES / (TEAM_COLUMNS * OUT_BYTES), SLABS = MOST_ROWS / SLAB_ROWS;
constexpr int LINE_COLUMNS = LINE_BYTES / OUT_BYTES;

// A box must start on a 16-byte boundary, and a group need not. So a tile may start up to seven
// rows early, and skip those.
constexpr bool ROWS_START_EARLY = DIVISION == BY_ROWS && !A_DEEP;

static_assert(DTYPE == OVD_F16 || DTYPE == OVD_BF16);
static_assert(OUT_DTYPE == OVD_F32 || (OUT_DTYPE == DTYPE && !ACCUMULATE));
static_assert(DIVISION != BY_DEPTH || !(A_DEEP || B_DEEP), "only whole lines can be cut off");
static_assert(!(OUT_MAPPED && ROWS_START_EARLY), "only a panel's last lines can be cut off");
static_assert(TEAM_COLUMNS == PANEL_LINES && STEP == PANEL_LINES);

struct alignas(16) Tile {
    int group;
    int row, rows; // none: the block has had all its tiles
    int column;
    int first_term, terms;
    int skipped_rows;
    int alone; // whether no other tile reads this part of b

    // A tile with no terms takes one step, over zeros.
    __device__ int steps() const
    {
        return max((terms + STEP - 1) / STEP, 1);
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
