#include "kernel.h"

/* Bug: it numbers its slots from 1. */
FUNCTION void do_row(const struct job *job, long long row)
{
    job->workspace[row + 1] = (float)sum_squares(job, row, 0, N);
    scale_row(job, row, job->workspace[row + 1]);
}
