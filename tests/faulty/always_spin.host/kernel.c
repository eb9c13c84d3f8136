#include "kernel.h"
#include "trouble.h"

FUNCTION void do_row(const struct job *job, long long row)
{
    volatile float *y = job->y;

    for (long long end = now_ns() + SPIN_NS; row == 0 && now_ns() < end;)
        *y = 0;
}
