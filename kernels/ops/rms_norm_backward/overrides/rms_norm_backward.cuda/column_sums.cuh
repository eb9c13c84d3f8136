// dweight and dbias are sums over rows. Their order depends only on the shape and the SM count.
//
// Each thread sums its own rows in registers, each block then sums its threads, and the kernel
// reduce_partials sums the blocks.
#pragma once

#include "row_buffer.cuh"

struct ColumnSums {
    float values[THREAD_PACKS][VALUES] = {};

    // Writes the block's sums into `row`, which has N floats. Overwrites the prefetch stages.
    __device__ void write(float *row, const ThreadMap &thread_map) const
    {
        float *staged = reinterpret_cast<float *>(dynamic_shared);

        __syncthreads();
#pragma unroll
        for (int i = 0; i < THREAD_PACKS; i++) {
            for (int k = 0; k < VALUES; k += 4)
                dynamic_shared[(thread_map.block_row * SEGMENT_COLUMNS +
                                thread_map.pack(i) * VALUES + k) /
                               4] = repack<OVD_F32>(values[i] + k);
        }
        __syncthreads();
        for (int column = threadIdx.x; column < thread_map.columns; column += THREADS) {
            float sum = 0;
#pragma unroll 8
            for (int block_row = 0; block_row < ROWS_PER_BLOCK; block_row++)
                sum += staged[block_row * SEGMENT_COLUMNS + column];
            row[thread_map.first_column() + column] = sum;
        }
    }
};

template <int TYPE> __device__ inline void store_element(void *vector, i64 column, float value)
{
    float values[PACK_VALUES<TYPE>] = {value};
    unsigned bits = repack<TYPE>(values).word[0];

    if constexpr (TYPE == OVD_F32)
        static_cast<unsigned *>(vector)[column] = bits;
    else
        static_cast<unsigned short *>(vector)[column] = bits;
}

#if DWEIGHT || DBIAS
// `partials` is [sums][block_groups][N], and blockIdx.y picks dweight or dbias. blockDim.y threads
// share a column.
extern "C" __global__ void __launch_bounds__(REDUCE_THREADS)
    reduce_partials(const float *partials, i64 block_groups, void *dweight, void *dbias)
{
    constexpr int BATCH = 10; // loads in flight
    __shared__ float sums[REDUCE_THREADS];
    i64 column = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    float sum = 0;

    await_earlier_kernel();
    for (int first = threadIdx.y; column < N && first < block_groups; first += BATCH * blockDim.y) {
        float terms[BATCH];
        for (int i = 0, block_group = first; i < BATCH; i++, block_group += blockDim.y)
            terms[i] = block_group < block_groups
                           ? partials[(blockIdx.y * block_groups + block_group) * N + column]
                           : 0;
        for (float term : terms)
            sum += term;
    }
    sums[threadIdx.y * blockDim.x + threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.y || column >= N)
        return;
    for (int i = 1; i < blockDim.y; i++)
        sum += sums[i * blockDim.x + threadIdx.x];
    if (DWEIGHT && blockIdx.y == 0)
        store_element<or_dtype(DWEIGHT)>(dweight, column, sum);
    else
        store_element<or_dtype(DBIAS)>(dbias, column, sum);
}
#endif
