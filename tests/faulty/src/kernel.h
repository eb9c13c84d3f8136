/* The sound part of every faulty kernel, as C and as CUDA. The including file defines do_row. */
#pragma once

#include <ovd_override.h>

/* Compiles go wrong from this row length on. */
#define LONG_ROW 4096

#ifdef __CUDACC__
#define FUNCTION static __device__ inline
#else
#include <math.h>
#define FUNCTION static inline
#endif

struct job {
    const float *x, *weight;
    float *y, *rstd;
    long long m;
    float eps;
};

FUNCTION void do_row(const struct job *job, long long row);

/* Launches go wrong on the row that an odd count leaves without a partner. */
FUNCTION int is_unpaired(const struct job *job, long long row)
{
    return row == job->m - 1 && job->m % 2;
}

FUNCTION void scale_row(const struct job *job, long long row, double squares)
{
    double rstd = 1 / sqrt(squares / N + job->eps);

    for (int i = 0; i < N; i++) {
        double value = job->x[row * N + i] * rstd;
        job->y[row * N + i] = (float)(job->weight ? value * job->weight[i] : value);
    }
    if (job->rstd)
        job->rstd[row] = (float)rstd;
}

FUNCTION void normalise_row(const struct job *job, long long row)
{
    const float *x = job->x + row * N;
    double squares = 0;

    for (int i = 0; i < N; i++)
        squares += (double)x[i] * x[i];
    scale_row(job, row, squares);
}

#ifdef __CUDACC__
extern "C" __global__ void rms_norm(const float *x, const float *weight, float *y, float *rstd,
                                    long long m, float eps)
{
    struct job job = {x, weight, y, rstd, m, eps};

    do_row(&job, blockIdx.x);
}
#else
ovd_host_kernel rms_norm;

void rms_norm(const union ovd_arg *args)
{
    struct job job = {args[0].pointer, args[1].pointer, args[2].pointer,
                      args[3].pointer, args[4].integer, args[5].scalar};

    for (long long row = 0; row < job.m; row++)
        do_row(&job, row);
}
#endif
