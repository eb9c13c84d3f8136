/*
 * Waking a sleeping process costs more than many kernels take, and a call would wake four times. So
 * for a short while after each step of a call, client, supervisor and executor poll instead.
 */
#pragma once

#include <sched.h>
#include <stdint.h>

#define SPIN_WINDOW_NS 250000
#define SPIN_MIN_CPUS 4

/* 0 where the three could not each have a CPU. */
static inline uint64_t spin_window_ns(void)
{
    cpu_set_t cpus;

    if (sched_getaffinity(0, sizeof cpus, &cpus) == 0 && CPU_COUNT(&cpus) < SPIN_MIN_CPUS)
        return 0;
    return SPIN_WINDOW_NS;
}
