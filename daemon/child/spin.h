/*
 * Waking a sleeping process costs more than many kernels take, and a call passes through two. So
 * for a short while after each step of a call, supervisor and executor poll instead of sleeping.
 */
#pragma once

#include <sched.h>
#include <stdint.h>

/* 0 where the client, the supervisor and the executor could not each have a CPU. */
static inline uint64_t spin_window_ns(void)
{
    cpu_set_t cpus;

    return sched_getaffinity(0, sizeof cpus, &cpus) == 0 && CPU_COUNT(&cpus) < 4 ? 0 : 100000;
}
