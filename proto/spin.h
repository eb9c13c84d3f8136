/*
 * How long to busy-wait before sleeping. Waking a process takes longer than many kernels do, and an
 * isolated call needs four wake-ups. So after each step of a call, the client, the supervisor and
 * the executor poll for a short while.
 */
#pragma once

#include <sched.h>
#include <stdint.h>

#define SPIN_WINDOW_NS 250000
#define SPIN_MIN_CPUS 4

/* Returns 0 if there are too few CPUs for all three processes to poll at once. */
static inline uint64_t spin_window_ns(void)
{
    cpu_set_t cpus;

    if (sched_getaffinity(0, sizeof cpus, &cpus) == 0 && CPU_COUNT(&cpus) < SPIN_MIN_CPUS)
        return 0;
    return SPIN_WINDOW_NS;
}
