// Loads FP8 scales into the pipeline. They may have any strides, so they are copied with cp.async,
// not TMA. That takes a warp of its own, since the producer warp has no time to spare.
#pragma once

#include "pipeline.cuh"

// Whether each column of b has its own scale, rather than one for the tile.
constexpr bool SCALE_EACH_COLUMN = SCALING == ROW_SCALED || GROUPING == GROUPED_K;

static_assert(TILE_N == SCALE_BLOCK);

struct Scales {
    const float *data;
    i64 group, mn_stride, k_stride;
};

// Permutes the columns' scales so that a thread loads its four, of 16 columns, as one float4.
__device__ inline unsigned place_of_column(unsigned column)
{
    return column / 16 * 16 + column / 2 % 4 * 4 + column / 8 % 2 * 2 + column % 2;
}

// Copies one lane's share of up to MAX_COUNT scales of a tile, one block of k at a time.
template <int MAX_COUNT> class ScaleCopier
{
  public:
    __device__ ScaleCopier(const Scales &scales, const Tile &tile, int first, int count)
        : scales(scales), left(count - int(threadIdx.x % 32)), bytes(tile.k_count ? 4 : 0)
    {
        int block = tile.k_start / unsigned(SCALE_BLOCK);

        next = scales.data + tile.group * scales.group + block * scales.k_stride +
               (first + threadIdx.x % 32) * scales.mn_stride;
    }

    // A tile with an empty range of k gets zeros, as its scales may hold anything.
    __device__ void copy(const float *to)
    {
        const float *from = next;

#pragma unroll
        for (int i = 0; i < MAX_COUNT; i += 32) {
            asm volatile(
                "{ .reg .pred p; setp.lt.s32 p, %3, %4;\n"
                "@p cp.async.ca.shared.global [%0], [%1], 4, %2; }" ::"r"(shared_address(to + i)),
                "l"(from), "r"(bytes), "r"(i), "r"(left)
                : "memory");
            from += 32 * scales.mn_stride;
        }
        next += scales.k_stride;
    }

  private:
    const Scales &scales;
    const float *next;
    const int left, bytes;
};

// Synchronises the producer warp with the scale warp, once a stage holds the next Tile.
__device__ inline void sync_producer_warps()
{
    asm volatile("bar.sync %0, 64;" ::"n"(1 + CONSUMERS) : "memory");
}

// The scale warp's main loop. Row scales are loaded only with a tile's last step.
__device__ inline void produce_scales(const Scales &scale_a, const Scales &scale_b, int n,
                                      Pipeline pipeline)
{
    unsigned lane = threadIdx.x % 32;
    Tile tile;

    do {
        sync_producer_warps();
        tile = pipeline.tile();

        int columns = tile.rows ? n - tile.column : 0;
        ScaleCopier<MAX_TILE_M> a(scale_a, tile, tile.row, tile.rows);
        ScaleCopier<SCALE_EACH_COLUMN ? TILE_N : 1> b(
            scale_b, tile, SCALE_EACH_COLUMN ? tile.column : tile.column / unsigned(SCALE_BLOCK),
            SCALE_EACH_COLUMN ? columns : columns > 0);
#pragma unroll 1
        for (int left = tile.steps(); left; left--) {
            pipeline.await_empty();
            if (SCALING == BLOCK_SCALED || left == 1) {
                a.copy(pipeline.scales() + TILE_N + lane);
                b.copy(pipeline.scales() + place_of_column(lane));
            }
            // Each lane arrives when its copies have landed.
            asm volatile(
                "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(pipeline.full())
                : "memory");
            pipeline.advance();
        }
    } while (tile.rows);
    asm volatile("cp.async.wait_all;" ::: "memory");
}
