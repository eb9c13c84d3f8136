/* Hanging and faulting, as C and as CUDA. The including file defines FUNCTION first. */
#pragma once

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

FUNCTION void fault(void *near)
{
#ifdef __CUDACC__
    (void)near;
    __trap();
#else
    /* Far outside any address space. */
    ((volatile float *)near)[1LL << 60] = -1;
#endif
}
