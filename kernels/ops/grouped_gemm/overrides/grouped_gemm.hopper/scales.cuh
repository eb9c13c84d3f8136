// Brings FP8's scales into the ring. They may have any strides, so they come by cp.async. That
// takes a warp of its own: the producer's has no time to spare.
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

// A lane's share of up to MOST scales of one tile, block after block.
template <int MOST> class ScaleCopier
{
  public:
    __device__ ScaleCopier(const Scales &scales, const Tile &tile, int first, int count)
        : scales(scales), left(count - int(threadIdx.x % 32)), bytes(tile.terms ? 4 : 0)
    {
        int block = tile.first_term / unsigned(SCALE_BLOCK);

        next = scales.data + tile.group * scales.group + block * scales.deep +
               (first + threadIdx.x % 32) * scales.wide;
    }

    // A tile with no terms gets zeros, as its scales may be anything.
    __device__ void copy(const float *to)
    {
        const float *from = next;

#pragma unroll
        for (int i = 0; i < MOST; i += 32) {
            asm volatile(
                "{ .reg .pred p; setp.lt.s32 p, %3, %4;\n"
                "@p cp.async.ca.shared.global [%0], [%1], 4, %2; }" ::"r"(shared_address(to + i)),
                "l"(from), "r"(bytes), "r"(i), "r"(left)
                : "memory");
            from += 32 * scales.wide;
        }
        next += scales.deep;
    }

  private:
    const Scales &scales;
    const float *next;
    const int left, bytes;
};

// For the producer's warp and the scales', once a tile's first stage says what it is.
__device__ inline void pass_tile()
{
    asm volatile("bar.sync %0, 64;" ::"n"(1 + TEAMS) : "memory");
}

// For one whole warp. Row scales come only with a tile's last step.
__device__ inline void feed_scales(const Scales &scale_a, const Scales &scale_b, int n, Ring ring)
{
    unsigned lane = threadIdx.x % 32;
    Tile tile;

    do {
        pass_tile();
        tile = ring.tile();

        int columns = tile.rows ? n - tile.column : 0;
        ScaleCopier<MOST_ROWS> a(scale_a, tile, tile.row, tile.rows);
        ScaleCopier<SCALE_EACH_COLUMN ? TILE_COLUMNS : 1> b(
            scale_b, tile, SCALE_EACH_COLUMN ? tile.column : tile.column / unsigned(SCALE_BLOCK),
            SCALE_EACH_COLUMN ? columns : columns > 0);
#pragma unroll 1
        for (int left = tile.steps(); left; left--) {
            ring.await_empty();
            if (SCALING == BLOCK_SCALED || left == 1) {
                a.copy(ring.scales() + TILE_COLUMNS + lane);
                b.copy(ring.scales() + place_of_column(lane));
            }
            // Each lane arrives when its copies have landed.
            asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(ring.full())
                         : "memory");
            ring.advance();
        }
    } while (tile.rows);
    asm volatile("cp.async.wait_all;" ::: "memory");
}
