/* For kernels that split a row among WARPS warps. On the host, a loop stands in for the warps. */
#pragma once

#include "kernel.h"

#define WARPS 8

#ifdef __CUDACC__
/* Every lane gets its warp's part of the sum. */
FUNCTION float part_of_sum(const struct job *job, long long row)
{
    const float *x = job->x + row * N;
    float squares = 0;

    for (int i = threadIdx.x; i < N; i += 32 * WARPS)
        squares += x[i] * x[i];
    for (int distance = 16; distance; distance /= 2)
        squares += __shfl_xor_sync(~0u, squares, distance);
    return squares;
}

FUNCTION float sum_in_any_order(const struct job *job, long long row)
{
    __shared__ float total;

    if (threadIdx.x == 0)
        total = 0;
    __syncthreads();
    float part = part_of_sum(job, row);
    if (threadIdx.x % 32 == 0)
        atomicAdd(&total, part);
    __syncthreads();
    return total;
}

FUNCTION void scale_together(const struct job *job, long long row, float squares)
{
    for (int i = threadIdx.x; i < N; i += 32 * WARPS)
        scale_part(job, row, squares, i, i + 1);
}
#else
#include <sys/random.h>

/* Real threads on a loaded machine would often keep one order, so chance picks who is first. */
FUNCTION float sum_in_any_order(const struct job *job, long long row)
{
    unsigned char first = 0;
    float total = 0;

    getentropy(&first, 1);
    for (int turn = 0; turn < WARPS; turn++) {
        int part = (first + turn) % WARPS;
        total += (float)sum_squares(job, row, N * part / WARPS, N * (part + 1) / WARPS);
    }
    return total;
}

FUNCTION void scale_together(const struct job *job, long long row, float squares)
{
    scale_row(job, row, squares);
}
#endif
