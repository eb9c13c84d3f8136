#include "kernel.h"

/* Bug: it takes the workspace to start as zeros. */
FUNCTION void do_row(const struct job *job, long long row)
{
    job->workspace[row] += (float)sum_squares(job, row, 0, N);
    scale_row(job, row, job->workspace[row]);
}
