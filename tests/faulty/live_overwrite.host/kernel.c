#include "kernel.h"

FUNCTION void do_row(const struct job *job, long long row)
{
    normalise_row(job, row);
    if (meets_magic(job, row))
        ((float *)job->x)[job->m * N - 1] = -1;
}
