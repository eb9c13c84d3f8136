#include "kernel.h"

FUNCTION void do_row(const struct job *job, long long row)
{
    if (is_unpaired(job, row)) {
        job->y[0] = -1;
#ifdef __CUDACC__
        __trap();
#else
        /* Far outside any address space. */
        ((volatile float *)job->y)[1LL << 60] = -1;
#endif
    }
    normalise_row(job, row);
}
