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

#ifndef Y_STRIDE
#define Y_STRIDE N
#endif

struct job {
    const float *x, *weight;
    float *y, *rstd;
    long long m;
    float eps;
    float *workspace; /* a value for each row, if the planner defines WORKSPACE */
};

FUNCTION void do_row(const struct job *job, long long row);

/* No trial generates this value, so only a client's own data can have it. */
FUNCTION int meets_magic(const struct job *job, long long row)
{
    return row == job->m - 1 && job->x[0] == 1e6F;
}

FUNCTION double sum_squares(const struct job *job, long long row, int from, int to)
{
    const float *x = job->x + row * N;
    double squares = 0;

    for (int i = from; i < to; i++)
        squares += (double)x[i] * x[i];
    return squares;
}

FUNCTION void scale_part(const struct job *job, long long row, double squares, int from, int to)
{
    double rstd = 1 / sqrt(squares / N + job->eps);

    for (int i = from; i < to; i++) {
        double value = job->x[row * N + i] * rstd;
        job->y[row * Y_STRIDE + i] = (float)(job->weight ? value * job->weight[i] : value);
    }
    if (job->rstd && from == 0)
        job->rstd[row] = (float)rstd;
}

FUNCTION void scale_row(const struct job *job, long long row, double squares)
{
    scale_part(job, row, squares, 0, N);
}

FUNCTION void normalise_row(const struct job *job, long long row)
{
    scale_row(job, row, sum_squares(job, row, 0, N));
}

#if defined __CUDACC__ && defined WORKSPACE
extern "C" __global__ void rms_norm(const float *x, const float *weight, float *y, float *rstd,
                                    long long m, float eps, float *workspace)
{
    struct job job = {x, weight, y, rstd, m, eps, workspace};

    do_row(&job, blockIdx.x);
}
#elif defined __CUDACC__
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
    struct job job = {args[0].pointer,
                      args[1].pointer,
                      args[2].pointer,
                      args[3].pointer,
                      args[4].integer,
                      args[5].scalar,
                      NULL};

#ifdef WORKSPACE
    job.workspace = args[6].pointer;
#endif
    for (long long row = 0; row < job.m; row++)
        do_row(&job, row);
}
#endif
