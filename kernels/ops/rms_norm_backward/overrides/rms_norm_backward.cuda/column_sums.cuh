// dweight and dbias: sums over rows, in an order that the shape and the GPU's size decide.
//
// A thread adds up its own rows, a block then its teams, and add_crews the blocks.
#pragma once

#include "window.cuh"

struct ColumnSums {
    float values[HELD][VALUES] = {};

    // Writes the block's sums, given the first column of a row of N. It overwrites the ring.
    __device__ void write(float *row, const Seat &seat) const
    {
        float *teams = reinterpret_cast<float *>(dynamic_shared);

        __syncthreads();
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            for (int k = 0; k < VALUES; k += 4)
                dynamic_shared[(seat.team * SPAN + seat.pack(i) * VALUES + k) / 4] =
                    repack<OVD_F32>(values[i] + k);
        }
        __syncthreads();
        for (int column = threadIdx.x; column < seat.columns; column += THREADS) {
            float sum = 0;
#pragma unroll 8
            for (int team = 0; team < TEAMS; team++)
                sum += teams[team * SPAN + column];
            row[seat.first_column() + column] = sum;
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
// `partials` is [sums][crews][N], with blockIdx.y the sum. blockDim.y threads share a column.
extern "C" __global__ void __launch_bounds__(ADDERS)
    add_crews(const float *partials, i64 crews, void *dweight, void *dbias)
{
    constexpr int BATCH = 10; // loads in flight
    __shared__ float sums[ADDERS];
    i64 column = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    float sum = 0;

    await_earlier_kernel();
    for (int first = threadIdx.y; column < N && first < crews; first += BATCH * blockDim.y) {
        float terms[BATCH];
        for (int i = 0, crew = first; i < BATCH; i++, crew += blockDim.y)
            terms[i] = crew < crews ? partials[(blockIdx.y * crews + crew) * N + column] : 0;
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
