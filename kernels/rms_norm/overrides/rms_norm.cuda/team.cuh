// The LANES threads that share a row. A block of THREADS threads holds one team or several.
#pragma once

using i64 = long long;

constexpr int TEAMS = THREADS / LANES;

static_assert(LANES % 32 == 0 || 32 % LANES == 0, "a team is whole warps, or an even part of one");
static_assert(THREADS % LANES == 0 && THREADS % 32 == 0, "a block is whole teams and whole warps");

// Every thread of a team gets the same bits.
__device__ inline float team_sum(float value)
{
    for (int distance = (LANES < 32 ? LANES : 32) / 2; distance; distance /= 2)
        value += __shfl_xor_sync(~0u, value, distance);
    if constexpr (LANES > 32) {
        __shared__ float warps[THREADS / 32];
        if (threadIdx.x % 32 == 0)
            warps[threadIdx.x / 32] = value;
        __syncthreads();
        value = 0;
        for (int i = 0; i < LANES / 32; i++)
            value += warps[(TEAMS == 1 ? 0 : threadIdx.x / LANES * (LANES / 32)) + i];
    }
    return value;
}

// Narrow rows have many rstd for few bytes of x, so a block writes them together, in whole sectors.
__device__ inline void write_rstd(float *rstd, i64 m, float scale)
{
    i64 first = i64(blockIdx.x) * TEAMS;
    unsigned team = threadIdx.x / LANES;
    bool leads = threadIdx.x % LANES == 0;

    if constexpr (LANES <= 32) {
        __shared__ float scales[TEAMS];
        if (leads)
            scales[team] = scale;
        __syncthreads();
        if (threadIdx.x < TEAMS && first + threadIdx.x < m)
            rstd[first + threadIdx.x] = scales[threadIdx.x];
    } else if (leads && first + team < m) {
        rstd[first + team] = scale;
    }
}
