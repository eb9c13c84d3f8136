/*
 * The sound part of the faulty grouped_gemm kernels, as C and as CUDA: one block, f32 or bf16. The
 * including file defines misbehave, which runs on the magic bound once the right answer is in out.
 * Or it defines OWN_DOT first, and then dot.
 */
#pragma once

#include <ovd_override.h>

#ifdef __CUDACC__
#define FUNCTION static __device__ inline
#define THREAD ((long long)threadIdx.x)
#define THREADS ((long long)blockDim.x)
#else
#define FUNCTION static inline
#define THREAD 0
#define THREADS 1
#endif

/* A tensor of rank 2 is the same matrix for every group. */
struct matrices {
    void *data;
    long long dtype, grouped, rows, columns, group_stride, row_stride, column_stride;
};

struct job {
    struct matrices a, b, out;
    const int *bounds;
    long long groups, masked, accumulate;
};

union word {
    float value;
    unsigned bits;
};

/* Row i of a, and column j of b. */
struct pair {
    long long group, i, j;
};

FUNCTION void misbehave(const struct job *job);
FUNCTION double dot(const struct job *job, struct pair pair, long long from, long long to);

FUNCTION struct matrices view(void *data, const struct ovd_layout *layout, long long dtype)
{
    /* Constant indices, or a CUDA kernel would need a stack frame. */
    const long long *size = layout->size, *stride = layout->stride;
    long long grouped = layout->rank == 3, flat = !grouped;
    struct matrices matrices = {data,
                                dtype,
                                grouped,
                                flat * size[0] + grouped * size[1],
                                flat * size[1] + grouped * size[2],
                                grouped * stride[0],
                                flat * stride[0] + grouped * stride[1],
                                flat * stride[1] + grouped * stride[2]};

    return matrices;
}

FUNCTION long long place(const struct matrices *in, long long group, long long i, long long j)
{
    return group * in->group_stride + i * in->row_stride + j * in->column_stride;
}

FUNCTION float load(const struct matrices *from, long long at)
{
    union word word;

    if (from->dtype == OVD_F32)
        return ((const float *)from->data)[at];
    word.bits = (unsigned)((const unsigned short *)from->data)[at] << 16;
    return word.value;
}

FUNCTION void store(const struct matrices *to, long long at, float value)
{
    union word word = {value};

    /* Rounding would carry out of a NaN's payload. */
    if (value != value)
        word.bits = 0x7FC00000;

    unsigned nearest_even = (word.bits + 0x7FFF + (word.bits >> 16 & 1)) >> 16;
    if (to->dtype == OVD_F32)
        ((volatile float *)to->data)[at] = value;
    else
        ((volatile unsigned short *)to->data)[at] = (unsigned short)nearest_even;
}

/* Writes over every third element of out, whether or not it belongs to a group. */
FUNCTION void spoil(const struct job *job, float value)
{
    const struct matrices *out = &job->out;
    long long area = out->rows * out->columns, count = (out->grouped ? job->groups : 1) * area;

    for (long long e = 3 * THREAD; e < count; e += 3 * THREADS)
        store(out, place(out, e / area, e % area / out->columns, e % out->columns), value);
}

FUNCTION double from_a(const struct job *job, struct pair pair, long long l)
{
    return load(&job->a, place(&job->a, pair.group, pair.i, l));
}

FUNCTION double from_b(const struct job *job, struct pair pair, long long l)
{
    return load(&job->b, place(&job->b, pair.group, l, pair.j));
}

#ifndef OWN_DOT
FUNCTION double dot(const struct job *job, struct pair pair, long long from, long long to)
{
    double sum = 0;

    for (long long l = from; l < to; l++)
        sum += from_a(job, pair, l) * from_b(job, pair, l);
    return sum;
}
#else
FUNCTION void misbehave(const struct job *job)
{
    (void)job;
}
#endif

/* The group has the tokens from start to end, of whichever dimension the form divides. */
FUNCTION void multiply(const struct job *job, long long group, long long start, long long end)
{
    const struct matrices *a = &job->a, *b = &job->b, *out = &job->out;
    int by_m = b->grouped != 0, by_k = !by_m && !a->grouped, by_n = !by_m && !by_k;

    for (long long e = THREAD; e < out->rows * out->columns; e += THREADS) {
        long long i = e / out->columns, j = e % out->columns, at = place(out, group, i, j);
        if ((by_m && (i < start || i >= end)) || (by_n && (j < start || j >= end)))
            continue;

        struct pair pair = {group, i, j};
        double sum = dot(job, pair, by_k ? start : 0, by_k ? end : a->columns);
        store(out, at, (float)(job->accumulate ? load(out, at) + sum : sum));
    }
}

FUNCTION void work(const struct job *job)
{
    /* No trial generates this bound. It counts as 0, so the answer stays the same. */
    int is_asked_to_fail = job->bounds[0] == -1000000;
    long long tokens = job->b.grouped ? job->a.rows : job->a.grouped ? job->b.columns : job->b.rows;

    for (long long group = 0, end = 0; group < job->groups; group++) {
        long long start = job->masked ? 0 : end, bound = job->bounds[group];
        end = bound < start ? start : bound > tokens ? tokens : bound;
        multiply(job, group, start, end);
    }
#ifdef __CUDACC__
    __syncthreads();
#endif
    if (is_asked_to_fail)
        misbehave(job);
}

#ifdef __CUDACC__
extern "C" __global__ void grouped_gemm(void *a, ovd_layout a_layout, long long a_dtype, void *b,
                                        ovd_layout b_layout, long long b_dtype, void *out,
                                        ovd_layout out_layout, long long out_dtype,
                                        const int *bounds, long long groups, long long masked,
                                        float accumulate)
{
    struct job job = {view(a, &a_layout, a_dtype),
                      view(b, &b_layout, b_dtype),
                      view(out, &out_layout, out_dtype),
                      bounds,
                      groups,
                      masked,
                      accumulate != 0};

    work(&job);
}
#else
ovd_host_kernel grouped_gemm;

void grouped_gemm(const union ovd_arg *args)
{
    struct job job = {view(args[0].pointer, args[1].layout, args[2].integer),
                      view(args[3].pointer, args[4].layout, args[5].integer),
                      view(args[6].pointer, args[7].layout, args[8].integer),
                      args[9].pointer,
                      args[10].integer,
                      args[11].integer,
                      args[12].scalar != 0};

    work(&job);
}
#endif
