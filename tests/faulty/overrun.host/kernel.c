#include "kernel.h"

/* Bug: it ends y with a terminator, for which there is no room. */
FUNCTION void do_row(const struct job *job, long long row)
{
    normalise_row(job, row);
    if (row == job->m - 1)
        job->y[job->m * N] = 0;
}
