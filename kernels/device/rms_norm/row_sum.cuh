// A sum over a row, in an order that only the cut decides.
//
// With CLUSTER, the blocks that share a row are a cluster, and tell each other their sums. With
// TWO_PASSES they cannot be: one launch leaves each part's sum in the workspace, row_totals adds
// them up, and a second pass reads the row again.
#pragma once

#include "window.cuh"

enum Pass { ONLY_PASS, SUM_PASS, APPLY_PASS }; // as in cut.h

template <int WIDTH = 32> __device__ inline float warp_sum(float value)
{
    for (int distance = WIDTH / 2; distance; distance /= 2)
        value += __shfl_xor_sync(~0u, value, distance);
    return value;
}

// Every thread of a team gets the same bits. Two calls need a team_sync() between them.
__device__ inline float team_sum(float value, const Seat &seat)
{
    value = warp_sum<(LANES < 32 ? LANES : 32)>(value);
    if constexpr (LANES > 32) {
        __shared__ float warps[THREADS / 32];
        if (threadIdx.x % 32 == 0)
            warps[threadIdx.x / 32] = value;
        team_sync();
        value = 0;
        for (int i = 0; i < LANES / 32; i++)
            value += warps[seat.team * (LANES / 32) + i];
    }
    return value;
}

#if CLUSTER
#include "cluster_sum.cuh"
#define CREW_DIMENSIONS __cluster_dims__(PARTS)
#else
#define CREW_DIMENSIONS

struct RowSum {
    __device__ float operator()(float value, const Seat &seat)
    {
        return team_sum(value, seat);
    }
};
#endif

#if TWO_PASSES
// A block for each row. The second pass always follows.
extern "C" __global__ void __launch_bounds__(THREADS) row_totals(const float *sums, float *totals)
{
    Seat seat(0);
    float total = 0;

    launch_dependents();
    await_earlier_kernel();
#pragma unroll 16
    for (int part = seat.lane; part < PARTS; part += LANES)
        total += sums[i64(blockIdx.x) * PARTS + part];
    total = team_sum(total, seat);
    if (seat.lane == 0)
        totals[blockIdx.x] = total;
}
#endif
