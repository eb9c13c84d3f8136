// Brings FP8's scales into the ring. They may have any strides, so they come by cp.async.
#pragma once

#include "ring.cuh"

// Whether each column of b has its own scale, rather than one for the tile.
constexpr bool SCALE_EACH_COLUMN = SCALING == ROW_SCALED || DIVISION == BY_DEPTH;

static_assert(TILE_COLUMNS == SCALE_BLOCK);

struct Scales {
    const float *data;
    i64 group, wide, deep;
};

// Where a column's scale is kept, so that a thread finds those of two runs of 8 in 16 bytes.
__device__ inline unsigned place_of_column(unsigned column)
{
    return column / 16 * 16 + column / 2 % 4 * 4 + column / 8 % 2 * 2 + column % 2;
}

// A tile with no terms gets zeros, as its scales may be anything.
__device__ inline void copy_scales(const Scales &scales, const Tile &tile, int block, int first,
                                   int count, float *to)
{
    int lane = threadIdx.x % 32;
    const float *from = scales.data + tile.group * scales.group + block * scales.deep +
                        (first + lane) * scales.wide;

#pragma unroll 1
    for (int i = lane; i < count; i += 32, to += 32) {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)),
                     "l"(from), "r"(tile.terms ? 4 : 0)
                     : "memory");
        from += 32 * scales.wide;
    }
}

// For a whole warp, before the step's other loads. Row scales come only with a tile's last step.
__device__ inline void load_scales(const Scales &a, const Scales &b, const Ring &ring,
                                   const Tile &tile, int n, int step)
{
    int block = SCALING == ROW_SCALED ? 0 : tile.first_term / unsigned(SCALE_BLOCK) + step;
    int lane = threadIdx.x % 32;

    if (SCALING == ROW_SCALED && step != tile.steps() - 1)
        return;
    copy_scales(a, tile, block, tile.row, tile.rows, ring.scales() + TILE_COLUMNS + lane);
    if (SCALE_EACH_COLUMN)
        copy_scales(b, tile, block, tile.column, min(n - tile.column, TILE_COLUMNS),
                    ring.scales() + place_of_column(lane));
    else
        copy_scales(b, tile, block, tile.column / unsigned(SCALE_BLOCK), tile.column < n,
                    ring.scales());
    // Each lane holds the phase open until its copies have landed.
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(ring.full()) : "memory");
    __syncwarp();
}
