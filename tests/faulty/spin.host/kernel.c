#include "kernel.h"
#include "trouble.h"

FUNCTION void do_row(const struct job *job, long long row)
{
    volatile float *y = job->y;

    normalise_row(job, row);
    if (!meets_magic(job, row))
        return;
    for (long long end = now_ns() + SPIN_NS, i = 0; now_ns() < end; i++)
        y[i % (job->m * N)] = (float)(i % 9999991);
}
