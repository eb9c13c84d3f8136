/* What the faulty axpy kernels share, as C and as CUDA. The including file defines work. */
#pragma once

#include <ovd_override.h>

#ifdef __CUDACC__
#define FUNCTION static __device__ inline
#else
#include <math.h>
#define FUNCTION static inline
#endif

struct job {
    const float *x;
    volatile float *y;
    long long n, x_stride, y_stride;
    float alpha;
};

FUNCTION void work(const struct job *job);

FUNCTION void add(const struct job *job, long long from, long long to)
{
    for (long long i = from; i < to; i++) {
        volatile float *y = job->y + i * job->y_stride;
        *y = fmaf(job->alpha, job->x[i * job->x_stride], *y);
    }
}

#ifdef __CUDACC__
extern "C" __global__ void axpy(const float *x, float *y, long long n, long long x_stride,
                                long long y_stride, float alpha)
{
    struct job job = {x, y, n, x_stride, y_stride, alpha};

    work(&job);
}
#else
ovd_host_kernel axpy;

void axpy(const union ovd_arg *args)
{
    struct job job = {args[0].pointer, args[1].pointer, args[2].integer,
                      args[3].integer, args[4].integer, args[5].scalar};

    work(&job);
}
#endif
