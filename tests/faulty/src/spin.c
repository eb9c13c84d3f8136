#include "kernel.h"

#ifndef __CUDACC__
#include <time.h>
#endif

/* It gives up by itself, so that a broken watchdog cannot leave a GPU hung. */
#define SPIN_NS 7000000000LL

FUNCTION long long now_ns(void)
{
#ifdef __CUDACC__
    long long now;

    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
#else
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
#endif
}

FUNCTION void do_row(const struct job *job, long long row)
{
    volatile float *y = job->y;

    normalise_row(job, row);
    if (!is_unpaired(job, row))
        return;
    for (long long end = now_ns() + SPIN_NS, i = 0; now_ns() < end; i++)
        y[i % (job->m * N)] = (float)(i % 9999991);
}
