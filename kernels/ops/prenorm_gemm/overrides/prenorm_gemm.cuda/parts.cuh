// Adds up the parts of a tile's result: those of a block's crews, then those of several blocks.
#pragma once

#include "multiply.cuh"

constexpr int PART_COLUMNS = SPANS * SPAN_COLUMNS, CREW_FLOATS = PART_FLOATS(MOST_ROWS, SPANS);

static_assert(CREWS * CREW_FLOATS * 4 <= STAGES * BOTH_BYTES);

__device__ inline void add(float4 &sums, float4 more)
{
    sums = {sums.x + more.x, sums.y + more.y, sums.z + more.z, sums.w + more.w};
}

// Writes four floats of a finished tile, from that place in a part, to the outputs.
__device__ inline void deliver(const Split &split, unsigned tile, unsigned at, float4 four)
{
    const Outputs &outputs = split.outputs;
    unsigned products = split.tile_rows * PART_COLUMNS, column = at % PART_COLUMNS;
    bool squares = at >= products;
    unsigned row = tile * split.tile_rows + (squares ? at - products : at / PART_COLUMNS);
    float *to = squares ? outputs.sqr_sum + row * outputs.sqr_row
                        : outputs.out + row * outputs.row + column * outputs.column;
    i64 stride = squares ? outputs.sqr_row : outputs.column;
    int count = squares ? split.m - row : row < split.m ? split.n - column : 0;
    float sums[] = {four.x, four.y, four.z, four.w};

    if (count >= 4 && stride == 1 && reinterpret_cast<i64>(to) % sizeof four == 0) {
        *reinterpret_cast<float4 *>(to) = four;
        return;
    }
#pragma unroll
    for (int i = 0; i < 4 && i < count; i++)
        to[i * stride] = sums[i];
}

// Into the crew's part, which is laid out for the tallest tile.
__device__ inline void lay_out(const Slat &sums, unsigned first_row, float *part)
{
#pragma unroll
    for (int half = 0; half < 2; half++) {
        unsigned row = first_row + 8 * half + threadIdx.x % 32 / 4;
        float squares = sums.squares[half];

        squares += __shfl_xor_sync(~0u, squares, 1);
        squares += __shfl_xor_sync(~0u, squares, 2);
        if (threadIdx.x % 4 == 0)
            part[MOST_ROWS * PART_COLUMNS + row] = squares;
#pragma unroll
        for (int span = 0; span < SPANS; span++) {
            float *to = part + row * PART_COLUMNS + span * SPAN_COLUMNS + threadIdx.x % 4 * 2;
            *reinterpret_cast<float2 *>(to) = {sums.products[span][2 * half],
                                               sums.products[span][2 * half + 1]};
        }
    }
}

// For the whole block, whose stages are now spare. With no `part` to fill, the tile is finished.
// Memory idles meanwhile, so this is kept short: no bounds, and no division by n.
__device__ inline void add_crews(const Split &split, unsigned tile, const Sums &sums, float *spare,
                                 float *part)
{
    unsigned products = split.tile_rows * PART_COLUMNS;

    __syncthreads();
#pragma unroll
    for (int slat = 0; slat < SLATS; slat++)
        lay_out(sums[slat], first_row(slat), spare + own_crew() * CREW_FLOATS);
    __syncthreads();
#pragma unroll 1
    for (unsigned at = 4 * threadIdx.x; at < split.part_floats(); at += 4 * THREADS) {
        const float *from = spare + (at < products ? at : at - products + MOST_ROWS * PART_COLUMNS);
        float4 four = {};
#pragma unroll
        for (int crew = 0; crew < CREWS; crew++)
            add(four, *reinterpret_cast<const float4 *>(from + crew * CREW_FLOATS));
        if (part)
            *reinterpret_cast<float4 *>(part + at) = four;
        else
            deliver(split, tile, at, four);
    }
    __syncthreads();
}

// For whole warps. Each `ways` neighbouring threads take four floats, and share out the parts.
__device__ inline void add_blocks(const Split &split, unsigned tile, unsigned thread, unsigned ways)
{
    unsigned first = tile * split.steps / split.share;
    unsigned last = ((tile + 1) * split.steps - 1) / split.share;
    unsigned at = thread / ways * 4, way = thread % ways;
    unsigned floats = split.part_floats();
    float4 sums = {};

    await_earlier_kernel();
    if (first == last)
        return;
    for (unsigned start = first + way; start <= last && at < floats; start += ADDER_LOADS * ways) {
        float4 parts[ADDER_LOADS] = {};
#pragma unroll
        for (int i = 0; i < ADDER_LOADS; i++) {
            unsigned block = start + i * ways;
            if (block <= last)
                parts[i] = __ldcg(
                    reinterpret_cast<const float4 *>(split.part_of(block, block == first) + at));
        }
#pragma unroll
        for (int i = 0; i < ADDER_LOADS; i++)
            add(sums, parts[i]);
    }
    for (unsigned distance = 1; distance < ways; distance *= 2) {
        auto across = [&](float sum) { return __shfl_xor_sync(~0u, sum, distance); };
        add(sums, {across(sums.x), across(sums.y), across(sums.z), across(sums.w)});
    }
    if (way == 0 && at < floats)
        deliver(split, tile, at, sums);
}
