// One step of a team's product in FP8.
//
// The tensor cores sum FP8 products in too few bits, so each step starts afresh, and is then scaled
// and added to the sums in fp32. Meanwhile the other team has the tensor cores.
//
// The tile is not transposed as in 16 bits. A thread would need a scale for every two sums, and
// shared memory cannot deliver those beside wgmma's operands. So the teams take a's panels in turn.
// Of each 8 columns, a thread has four sums: two neighbouring columns in each of two rows, 8 apart.
#pragma once

#include "factors.cuh"
#include "wgmma.cuh"

constexpr int PANEL_SUMS = PANEL_LINES * TILE_COLUMNS / TEAM_THREADS;

using Partial = float[PANEL_SUMS];

// Which of the tile's panels of rows is a team's first or second.
__device__ inline int panel_of_team(int team, int own)
{
    return own * TEAMS + team;
}

__device__ inline int count_panels(const Tile &tile, int team)
{
    return (divide_up(tile.rows, PANEL_LINES) + TEAMS - 1 - team) / TEAMS;
}

// clang-format off
#define WGMMA(slice, adds)                                                                        \
    "mad.lo.u32 low, " #slice ", %66, %64; mov.b64 a, {low, %67};\n"                              \
    "mad.lo.u32 low, " #slice ", %66, %65; mov.b64 b, {low, %67};\n"                              \
    "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" SUMS_128 "}, a, b, " adds ", 1, 1;\n"

// Overwrites the sums, as a description is never zero. If the compiler could tell, it would give
// each panel registers of its own, and spill.
__device__ inline void start_panel(Partial &sums, unsigned a, unsigned b)
{
    asm volatile("{ .reg .pred adds; .reg .b32 low; .reg .b64 a, b;\n"
                 "setp.eq.u32 adds, %65, 0; wgmma.fence.sync.aligned;\n"
                 WGMMA(0, "adds") WGMMA(1, "1") WGMMA(2, "1") WGMMA(3, "1")
                 "wgmma.commit_group.sync.aligned; }"
                 : BIND_64(0)
                 : "r"(a), "r"(b), "n"(SLICE<true>), "n"(LAYOUT_BITS)
                 : "memory");
}
// clang-format on

__device__ inline void await_panel(Partial &sums)
{
    asm volatile("wgmma.wait_group.sync.aligned 0;" : BIND_64(0)::"memory");
}

// Adds one panel's step to its sums. `stage` describes b's panels, which a's follow. The team must
// be back before the other has had its turn, so what can be is done `meanwhile`.
template <typename Work>
__device__ inline void multiply(Sums &sums, Partial &partial, Factors &factors, unsigned stage,
                                int team, int own, Work meanwhile)
{
    int panel = panel_of_team(team, own);

    start_panel(partial, stage + (TEAMS + panel) * (PANEL_BYTES / 16), stage);
    meanwhile();
    if (SCALING == BLOCK_SCALED)
        factors.read(panel, own == 0);
    await_panel(partial);
#pragma unroll
    for (int i = 0; i < PANEL_SUMS; i++)
        sums[own * PANEL_SUMS + i] += partial[i] * (SCALING == BLOCK_SCALED ? factors.of(i) : 1);
}

// At a tile's last step.
__device__ inline void apply_row_scales(Sums &sums, Factors factors, int team, int panels)
{
#pragma unroll
    for (int own = 0; own < TEAM_PANELS && own < panels; own++) {
        factors.read(panel_of_team(team, own), own == 0);
#pragma unroll
        for (int i = 0; i < PANEL_SUMS; i++)
            sums[own * PANEL_SUMS + i] *= factors.of(i);
    }
}
