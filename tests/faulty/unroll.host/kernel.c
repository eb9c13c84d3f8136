#include "kernel.h"

#ifdef __CUDACC__
#define UNROLL _Pragma("unroll")
#else
#define UNROLL _Pragma("GCC unroll 65534")
#endif

/* Bug: it keeps the whole row in registers, and compile time grows much faster than N does. */
FUNCTION void do_row(const struct job *job, long long row)
{
    const float *x = job->x + row * N;
    float *y = job->y + row * N, held[N];
    double squares = 0;

    UNROLL
    for (int i = 0; i < N; i++)
        y[i] = held[i] = x[i];
    UNROLL
    for (int i = N - 1; i >= 0; i--) {
        if (held[i] != 0)
            squares += (double)held[i] * y[i];
    }
    scale_row(job, row, squares);
}
