// Zeroes the elements of a stage that lie outside the group's range of k. TMA cannot do that when a
// group's boundary falls within a line.
#pragma once

#include "mma_8.cuh"
#include "tma.cuh"

// The bytes of a word that lie before `end`, as a mask.
__device__ inline unsigned bytes_before(int end)
{
    return __funnelshift_lc(~0u, 0, 8 * max(end, 0));
}

__device__ inline void mask_line(char *subtile, unsigned line, int first, int end)
{
#pragma unroll 1
    for (int at = 0; at < LINE_BYTES; at += 16) {
        if (at >= first && at + 16 <= end)
            continue;

        auto kept = [&](int i) {
            return bytes_before(end - at - i) & ~bytes_before(first - at - i);
        };
        uint4 &chunk =
            *reinterpret_cast<uint4 *>(subtile + line * LINE_BYTES + (at ^ line % 8 * 16));
        uint4 old = chunk;
        chunk = {old.x & kept(0), old.y & kept(4), old.z & kept(8), old.w & kept(12)};
    }
}

// Both operands are masked, since zero times NaN is NaN. Both warpgroups mask b and write the same
// bytes, so neither has to wait for the other.
__device__ inline void mask_step(const Pipeline &pipeline, const Tile &tile, int step,
                                 int warpgroup, int subtiles)
{
    int first = tile.early_k() - step * TILE_K, end = first + tile.k_count;
    unsigned thread = threadIdx.x % WARPGROUP_THREADS;
    int own = thread / SUBTILE_LINES;

    static_assert(TILE_N == WARPGROUP_THREADS &&
                  WARPGROUP_SUBTILES * SUBTILE_LINES == WARPGROUP_THREADS);
    if (first <= 0 && end >= TILE_K)
        return;
    first = max(first, 0);
    end = min(end, TILE_K);
    mask_line(pipeline.subtile(0), thread, first, end);
    if (own < subtiles)
        mask_line(pipeline.subtile(CONSUMERS + subtile_index(warpgroup, own)),
                  thread % SUBTILE_LINES, first, end);
    fence_async_proxy();
    warpgroup_sync(warpgroup);
}
