// Sums over a row. The order of the additions depends only on how the row is partitioned.
//
// With CLUSTER, the blocks that share a row form a cluster and exchange their sums. With TWO_PASSES
// the row is too long for a cluster: one launch writes each segment's sum to the workspace,
// row_totals adds those, and a second pass reads the row again.
#pragma once

#include "row_buffer.cuh"

enum Pass { ONLY_PASS, SUM_PASS, APPLY_PASS }; // as in partition.h

template <int WIDTH = 32> __device__ inline float warp_sum(float value)
{
    for (int distance = WIDTH / 2; distance; distance /= 2)
        value += __shfl_xor_sync(~0u, value, distance);
    return value;
}

// All row threads get a bitwise identical result. Call row_threads_sync() between two calls.
__device__ inline float row_threads_sum(float value, const ThreadMap &thread_map)
{
    value = warp_sum<(ROW_THREADS < 32 ? ROW_THREADS : 32)>(value);
    if constexpr (ROW_THREADS > 32) {
        __shared__ float warps[THREADS / 32];
        if (threadIdx.x % 32 == 0)
            warps[threadIdx.x / 32] = value;
        row_threads_sync();
        value = 0;
        for (int i = 0; i < ROW_THREADS / 32; i++)
            value += warps[thread_map.block_row * (ROW_THREADS / 32) + i];
    }
    return value;
}

#if CLUSTER
#include "cluster_sum.cuh"
#define CLUSTER_DIMS __cluster_dims__(SEGMENTS)
#else
#define CLUSTER_DIMS

struct RowSum {
    __device__ float operator()(float value, const ThreadMap &thread_map)
    {
        return row_threads_sum(value, thread_map);
    }
};
#endif

#if TWO_PASSES
// Adds the segments' sums, with a block for each row. It is never a plan's last launch.
extern "C" __global__ void __launch_bounds__(THREADS) row_totals(const float *sums, float *totals)
{
    ThreadMap thread_map(0);
    float total = 0;

    launch_dependents();
    await_earlier_kernel();
#pragma unroll 16
    for (int segment = thread_map.row_thread; segment < SEGMENTS; segment += ROW_THREADS)
        total += sums[i64(blockIdx.x) * SEGMENTS + segment];
    total = row_threads_sum(total, thread_map);
    if (thread_map.row_thread == 0)
        totals[blockIdx.x] = total;
}
#endif
