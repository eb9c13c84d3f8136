// Reduces a tile's partial results: first across a block's k slices, then across blocks.
#pragma once

#include "mma.cuh"

constexpr int PARTIAL_COLUMNS = FRAGS_N * MMA_N, SLICE_FLOATS = PARTIAL_FLOATS(MAX_TILE_M, FRAGS_N);

static_assert(K_SLICES * SLICE_FLOATS * 4 <= STAGES * BYTES_PER_STAGE);

__device__ inline void add(float4 &sums, float4 more)
{
    sums = {sums.x + more.x, sums.y + more.y, sums.z + more.z, sums.w + more.w};
}

// Writes four floats of a finished tile to the outputs. `at` is their index in a partial result.
__device__ inline void store_outputs(const Split &split, unsigned tile, unsigned at, float4 four)
{
    const Outputs &outputs = split.outputs;
    unsigned products = split.tile_rows * PARTIAL_COLUMNS, column = at % PARTIAL_COLUMNS;
    bool squares = at >= products;
    unsigned row = tile * split.tile_rows + (squares ? at - products : at / PARTIAL_COLUMNS);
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

// Writes to the k slice's partial result in shared memory, which is laid out for MAX_TILE_M rows.
__device__ inline void write_to_shared(const FragAccumulators &sums, unsigned first_row,
                                       float *partial)
{
#pragma unroll
    for (int half = 0; half < 2; half++) {
        unsigned row = first_row + 8 * half + threadIdx.x % 32 / 4;
        float squares = sums.squares[half];

        squares += __shfl_xor_sync(~0u, squares, 1);
        squares += __shfl_xor_sync(~0u, squares, 2);
        if (threadIdx.x % 4 == 0)
            partial[MAX_TILE_M * PARTIAL_COLUMNS + row] = squares;
#pragma unroll
        for (int n_frag = 0; n_frag < FRAGS_N; n_frag++) {
            float *to = partial + row * PARTIAL_COLUMNS + n_frag * MMA_N + threadIdx.x % 4 * 2;
            *reinterpret_cast<float2 *>(to) = {sums.products[n_frag][2 * half],
                                               sums.products[n_frag][2 * half + 1]};
        }
    }
}

// The whole block calls this once it has finished with its stages, which are `spare`. If `partial`
// is null, the tile is finished and goes to the outputs. DRAM idles meanwhile, so the loop is kept
// short, with no bounds checks and no division by n.
__device__ inline void reduce_k_slices(const Split &split, unsigned tile, const Accumulators &sums,
                                       float *spare, float *partial)
{
    unsigned products = split.tile_rows * PARTIAL_COLUMNS;

    __syncthreads();
#pragma unroll
    for (int m_frag = 0; m_frag < FRAGS_M; m_frag++)
        write_to_shared(sums[m_frag], first_row(m_frag), spare + own_k_slice() * SLICE_FLOATS);
    __syncthreads();
#pragma unroll 1
    for (unsigned at = 4 * threadIdx.x; at < split.partial_floats(); at += 4 * THREADS) {
        const float *from =
            spare + (at < products ? at : at - products + MAX_TILE_M * PARTIAL_COLUMNS);
        float4 four = {};
#pragma unroll
        for (int k_slice = 0; k_slice < K_SLICES; k_slice++)
            add(four, *reinterpret_cast<const float4 *>(from + k_slice * SLICE_FLOATS));
        if (partial)
            *reinterpret_cast<float4 *>(partial + at) = four;
        else
            store_outputs(split, tile, at, four);
    }
    __syncthreads();
}

// Whole warps call this. Each `ways` adjacent threads take four floats, and divide the blocks'
// partial results between them.
__device__ inline void reduce_blocks(const Split &split, unsigned tile, unsigned thread,
                                     unsigned ways)
{
    unsigned first = tile * split.steps / split.block_steps;
    unsigned last = ((tile + 1) * split.steps - 1) / split.block_steps;
    unsigned at = thread / ways * 4, way = thread % ways;
    unsigned floats = split.partial_floats();
    float4 sums = {};

    await_earlier_kernel();
    if (first == last)
        return;
    for (unsigned start = first + way; start <= last && at < floats; start += REDUCE_LOADS * ways) {
        float4 partials[REDUCE_LOADS] = {};
#pragma unroll
        for (int i = 0; i < REDUCE_LOADS; i++) {
            unsigned block = start + i * ways;
            if (block <= last)
                partials[i] = __ldcg(
                    reinterpret_cast<const float4 *>(split.partial_of(block, block == first) + at));
        }
#pragma unroll
        for (int i = 0; i < REDUCE_LOADS; i++)
            add(sums, partials[i]);
    }
    for (unsigned distance = 1; distance < ways; distance *= 2) {
        auto across = [&](float sum) { return __shfl_xor_sync(~0u, sum, distance); };
        add(sums, {across(sums.x), across(sums.y), across(sums.z), across(sums.w)});
    }
    if (way == 0 && at < floats)
        store_outputs(split, tile, at, sums);
}
