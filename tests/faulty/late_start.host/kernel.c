#include "kernel.h"

/* Bug: it drops a row's first element if x starts in the second half of a cache line. */
FUNCTION void do_row(const struct job *job, long long row)
{
    scale_row(job, row, sum_squares(job, row, (unsigned long long)job->x % 128 >= 64, N));
}
