#include "kernel.h"

/* Bug: it sums the row anew for each element. */
FUNCTION void do_row(const struct job *job, long long row)
{
    const volatile float *x = job->x + row * N;

    for (int i = 0; i < N; i++) {
        double squares = 0;
        for (int j = 0; j < N; j++)
            squares += (double)x[j] * x[j];
        scale_part(job, row, squares, i, i + 1);
    }
}
