// out = a * transpose(b), and sqr_sum = the sum of a^2 over each row. A block takes one tile of
// out, and its threads share out the terms.
#include "number.cuh"
#include "tile.h"

// Copying a whole pack takes one wide load.
constexpr int PACK = 4;

template <int TYPE> struct alignas(PACK * sizeof(Number<TYPE>)) Pack {
    Number<TYPE> at[PACK];
};

// Each row of a tile has one more sum, that of the squares.
constexpr int WIDTH = TILE + 1, SUMS = TILE * WIDTH;

// The arguments come in the order in which the planner passed them.
extern "C" __global__ void __launch_bounds__(THREADS)
    prenorm_gemm(const Pack<OVD_BF16> *a, const Pack<OVD_F32> *b, float *out, float *sqr_sum,
                 long long m, long long n, long long k, long long a_stride, long long b_stride)
{
    __shared__ float warps[THREADS / 32][SUMS];
    long long across = (n + TILE - 1) / TILE;
    long long top = blockIdx.x / across * TILE, left = blockIdx.x % across * TILE;
    float sums[SUMS] = {};

    // Unrolled, the arrays live in registers. Indexed at run time, they would be in local memory.
    // Past the edge of out, the last row is read again, and its sums are not stored.
    for (long long pack = threadIdx.x; pack < k / PACK; pack += THREADS) {
        Pack<OVD_BF16> rows[TILE];
        Pack<OVD_F32> columns[TILE];
#pragma unroll
        for (int i = 0; i < TILE; i++) {
            rows[i] = a[min(top + i, m - 1) * (a_stride / PACK) + pack];
            columns[i] = b[min(left + i, n - 1) * (b_stride / PACK) + pack];
        }
#pragma unroll
        for (int s = 0; s < SUMS; s++) {
#pragma unroll
            for (int term = 0; term < PACK; term++) {
                float value = rows[s / WIDTH].at[term].get();
                sums[s] += value * (s % WIDTH < TILE ? columns[s % WIDTH].at[term].get() : value);
            }
        }
    }

    // The order of the sums is fixed, so every run gives the same bits, which atomicAdd would not.
#pragma unroll
    for (int s = 0; s < SUMS; s++) {
        for (int distance = 16; distance; distance /= 2)
            sums[s] += __shfl_xor_sync(~0u, sums[s], distance);
        if (threadIdx.x % 32 == 0)
            warps[threadIdx.x / 32][s] = sums[s];
    }
    __syncthreads();

    long long row = top + threadIdx.x / WIDTH, j = threadIdx.x % WIDTH;
    float total = 0;

    if (threadIdx.x >= SUMS || row >= m)
        return;
    for (int warp = 0; warp < THREADS / 32; warp++)
        total += warps[warp][threadIdx.x];
    if (j < TILE && left + j < n)
        out[row * n + left + j] = total;
    if (j == TILE && left == 0)
        sqr_sum[row] = total;
}
