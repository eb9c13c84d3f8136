/* For kernels whose rows are shared by a team: warps on a GPU, and turns of a loop on the host. */
#pragma once

#include "kernel.h"

#define TEAM 8

#ifdef __CUDACC__
/* Every lane gets its warp's part of the sum. */
FUNCTION float part_of_sum(const struct job *job, long long row)
{
    const float *x = job->x + row * N;
    float squares = 0;

    for (int i = threadIdx.x; i < N; i += 32 * TEAM)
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
    for (int i = threadIdx.x; i < N; i += 32 * TEAM)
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
    for (int turn = 0; turn < TEAM; turn++) {
        int part = (first + turn) % TEAM;
        total += (float)sum_squares(job, row, N * part / TEAM, N * (part + 1) / TEAM);
    }
    return total;
}

FUNCTION void scale_together(const struct job *job, long long row, float squares)
{
    scale_row(job, row, squares);
}
#endif
