/*
 * The monotonic clock. A deadline is a CLOCK_MONOTONIC time in nanoseconds, which means the same in
 * every local process.
 */
#pragma once

#include <stdint.h>
#include <time.h>

#define NS_PER_MS UINT64_C(1000000)
#define CLOCK_NEVER UINT64_MAX

static inline uint64_t clock_now_ns(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000 * NS_PER_MS + (uint64_t)now.tv_nsec;
}

static inline uint64_t clock_after_ms(uint64_t ms)
{
    return clock_now_ns() + ms * NS_PER_MS;
}

/*
 * The time left, or 0 once the deadline has passed. It is rounded up, so that a wait of this length
 * never ends early.
 */
static inline uint64_t clock_ms_until(uint64_t deadline_ns)
{
    uint64_t now = clock_now_ns();

    return deadline_ns > now ? (deadline_ns - now - 1) / NS_PER_MS + 1 : 0;
}
