#include "kernel.h"
#include "trouble.h"

FUNCTION void do_row(const struct job *job, long long row)
{
    if (row == 0)
        fault(job->y);
}
