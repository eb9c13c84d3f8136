#include "kernel.h"

/* More than the 255 registers that a thread can have. */
#define HELD (N >= LONG_ROW ? 300 : 1)

FUNCTION void do_row(const struct job *job, long long row)
{
    const volatile float *x = job->x + row * N;
    float head[HELD];

#pragma unroll
    for (int i = 0; i < HELD; i++)
        head[i] = x[i];

    double squares = sum_squares(job, row, HELD, N);
#pragma unroll
    for (int i = HELD - 1; i >= 0; i--)
        squares += (double)head[i] * head[i];
    scale_row(job, row, squares);
}
