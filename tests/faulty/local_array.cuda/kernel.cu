#include "kernel.h"

/* The data picks the bin, and registers cannot be indexed, so the bins go on the stack. */
#define BINS (N >= LONG_ROW ? 32 : 1)

FUNCTION void do_row(const struct job *job, long long row)
{
    const float *x = job->x + row * N;
    double bins[BINS] = {}, squares = 0;

    for (int i = 0; i < N; i++)
        bins[__float_as_uint(x[i]) % BINS] += (double)x[i] * x[i];
    for (double bin : bins)
        squares += bin;
    scale_row(job, row, squares);
}
