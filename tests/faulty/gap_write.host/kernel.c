#include "kernel.h"

/* Bug: it takes what lies between the rows of y for padding of its own, and clears it. */
FUNCTION void do_row(const struct job *job, long long row)
{
    normalise_row(job, row);
    for (int i = N; i < Y_STRIDE && row + 1 < job->m; i++)
        job->y[row * Y_STRIDE + i] = 0;
}
