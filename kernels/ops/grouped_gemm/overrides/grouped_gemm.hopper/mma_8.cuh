// One step of a warpgroup's product in FP8.
//
// The tensor cores accumulate FP8 products in too few bits. So each step starts from zero, and is
// then scaled and added to the accumulators in fp32, while the other warpgroup uses the tensor
// cores.
//
// Unlike in bf16, the tile is not transposed. A thread would need a scale for every two
// accumulators, and shared memory cannot deliver those beside wgmma's operands. So the warpgroups
// take alternate subtiles of a. For each 8 columns, a thread has four accumulators: two adjacent
// columns in each of two rows that are 8 apart.
#pragma once

#include "scale_fragment.cuh"
#include "wgmma.cuh"

constexpr int SUBTILE_ACCS = SUBTILE_LINES * TILE_N / WARPGROUP_THREADS;

using Partial = float[SUBTILE_ACCS];

// The index in the tile of a warpgroup's first (own = 0) or second subtile of rows.
__device__ inline int subtile_index(int warpgroup, int own)
{
    return own * CONSUMERS + warpgroup;
}

__device__ inline int count_subtiles(const Tile &tile, int warpgroup)
{
    return (divide_up(tile.rows, SUBTILE_LINES) + CONSUMERS - 1 - warpgroup) / CONSUMERS;
}

// clang-format off
#define WGMMA(slice, adds)                                                                        \
    "mad.lo.u32 low, " #slice ", %66, %64; mov.b64 a, {low, %67};\n"                              \
    "mad.lo.u32 low, " #slice ", %66, %65; mov.b64 b, {low, %67};\n"                              \
    "wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" ACC_128 "}, a, b, " adds ", 1, 1;\n"

// Always overwrites the accumulators, since a descriptor is never zero. The test hides that from
// the compiler, which would otherwise give each subtile its own registers, and spill.
__device__ inline void start_subtile(Partial &acc, unsigned a, unsigned b)
{
    asm volatile("{ .reg .pred adds; .reg .b32 low; .reg .b64 a, b;\n"
                 "setp.eq.u32 adds, %65, 0; wgmma.fence.sync.aligned;\n"
                 WGMMA(0, "adds") WGMMA(1, "1") WGMMA(2, "1") WGMMA(3, "1")
                 "wgmma.commit_group.sync.aligned; }"
                 : BIND_64(0)
                 : "r"(a), "r"(b), "n"(K_BLOCK_STRIDE<true>), "n"(LAYOUT_BITS)
                 : "memory");
}
// clang-format on

__device__ inline void await_subtile(Partial &acc)
{
    asm volatile("wgmma.wait_group.sync.aligned 0;" : BIND_64(0)::"memory");
}

// Adds one step of one subtile to the accumulators. `stage` is the descriptor of b's subtiles,
// which a's follow. This warpgroup must be ready again before the other's wgmma ends, so any other
// work goes in `meanwhile`, which runs during the wgmma.
template <typename Work>
__device__ inline void multiply(Accumulators &acc, Partial &partial, ScaleFragment &scale_fragment,
                                unsigned stage, int warpgroup, int own, Work meanwhile)
{
    int subtile = subtile_index(warpgroup, own);

    start_subtile(partial, stage + (CONSUMERS + subtile) * (SUBTILE_BYTES / 16), stage);
    meanwhile();
    if (SCALING == BLOCK_SCALED)
        scale_fragment.read(subtile, own == 0);
    await_subtile(partial);
#pragma unroll
    for (int i = 0; i < SUBTILE_ACCS; i++)
        acc[own * SUBTILE_ACCS + i] +=
            partial[i] * (SCALING == BLOCK_SCALED ? scale_fragment.of(i) : 1);
}

// Call this after a tile's last step, whose stage holds the row scales.
__device__ inline void apply_row_scales(Accumulators &acc, ScaleFragment scale_fragment,
                                        int warpgroup, int subtiles)
{
#pragma unroll
    for (int own = 0; own < WARPGROUP_SUBTILES && own < subtiles; own++) {
        scale_fragment.read(subtile_index(warpgroup, own), own == 0);
#pragma unroll
        for (int i = 0; i < SUBTILE_ACCS; i++)
            acc[own * SUBTILE_ACCS + i] *= scale_fragment.of(i);
    }
}
