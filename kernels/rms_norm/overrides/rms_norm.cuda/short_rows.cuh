// Short contiguous rows that are not whole packs, an element at a time. The rows of a warp follow
// each other in memory, so its accesses still fill their sectors.
#pragma once

#include "pack.cuh"
#include "team.cuh"

constexpr int HELD = (N + LANES - 1) / LANES;

static_assert(HELD <= 8, "a thread's part of a row fits its registers");

template <int TYPE> __device__ inline float load_element(const void *tensor, i64 index)
{
    float values[PACK_VALUES<TYPE>];

    unpack<TYPE>({{TYPE == OVD_F32 ? static_cast<const unsigned *>(tensor)[index]
                                   : static_cast<const unsigned short *>(tensor)[index]}},
                 values);
    return values[0];
}

template <int TYPE> __device__ inline void store_element(void *tensor, i64 index, float value)
{
    float values[PACK_VALUES<TYPE>] = {value};
    unsigned bits = repack<TYPE>(values).word[0];

    if constexpr (TYPE == OVD_F32)
        static_cast<unsigned *>(tensor)[index] = bits;
    else
        static_cast<unsigned short *>(tensor)[index] = bits;
}

__device__ inline float rounded(float value)
{
    float values[PACK_VALUES<DTYPE>] = {value};

    unpack<DTYPE>(repack<DTYPE>(values), values);
    return values[0];
}

extern "C" __global__ void __launch_bounds__(THREADS)
    rms_norm_short(const void *x, const void *weight, void *y, float *rstd, float eps, float offset,
                   i64 m)
{
    int lane = threadIdx.x % LANES;
    i64 row = i64(blockIdx.x) * TEAMS + threadIdx.x / LANES;
    // A team past the last row still takes part in its warp's shuffles and its block's barrier.
    i64 start = (row < m ? row : m - 1) * N;
    float held[HELD], squares = 0;

#pragma unroll
    for (int i = 0, column = lane; i < HELD; i++, column += LANES) {
        held[i] = column < N ? load_element<DTYPE>(x, start + column) : 0;
        squares = fmaf(held[i], held[i], squares);
    }

    float scale = rsqrtf(fmaf(team_sum(squares), 1.0f / N, eps));
#pragma unroll
    for (int i = 0, column = lane; i < HELD; i++, column += LANES) {
        if (row >= m || column >= N)
            continue;
        float value = ROUND ? rounded(held[i] * scale) : held[i] * scale;
        if constexpr (WEIGHT != 0) {
            float factor = load_element<WEIGHT>(weight, column);
            value *= OFFSET ? factor + offset : factor;
        }
        store_element<OUT_DTYPE>(y, start + column, value);
    }
    if (rstd)
        write_rstd(rstd, m, scale);
}
