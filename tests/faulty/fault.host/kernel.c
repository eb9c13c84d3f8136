#include "kernel.h"
#include "trouble.h"

FUNCTION void do_row(const struct job *job, long long row)
{
    if (meets_magic(job, row)) {
        job->y[0] = -1;
        fault(job->y);
    }
    normalise_row(job, row);
}
