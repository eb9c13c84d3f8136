// Adds up the parts of a tile that several blocks shared.
#pragma once

#include "split.cuh"

__device__ inline void add(float (&sums)[4], float4 more)
{
    sums[0] += more.x;
    sums[1] += more.y;
    sums[2] += more.z;
    sums[3] += more.w;
}

// For whole warps. Each `ways` neighbouring threads take four floats, and share out the parts.
__device__ inline void add_up(const Split &split, unsigned tile, unsigned thread, unsigned ways)
{
    unsigned first = tile * split.steps() / split.share;
    unsigned last = ((tile + 1) * split.steps() - 1) / split.share;
    unsigned at = thread / ways * 4, way = thread % ways;
    unsigned floats = split.rows_of(tile) * (split.n + 1);
    float sums[4] = {};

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
#pragma unroll
        for (int i = 0; i < 4; i++)
            sums[i] += __shfl_xor_sync(~0u, sums[i], distance);
    }

    Destination to = split.outputs_of(tile);
#pragma unroll
    for (int i = 0; i < 4; i++) {
        unsigned row = (at + i) / (split.n + 1), column = (at + i) % (split.n + 1);

        if (way == 0 && at + i < floats)
            *(column < split.n ? to.out + row * to.row + column * to.column
                               : to.sqr_sum + row * to.sqr_row) = sums[i];
    }
}
