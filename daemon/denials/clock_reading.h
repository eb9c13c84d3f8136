/*
 * A reading of two clocks: the date, which can be set, and the time since boot, which cannot. Timed
 * denials use both, so that setting the date forward does not end them early.
 */
#pragma once

#include <stdint.h>

struct clock_reading {
    int64_t date; /* seconds since 1970 */
    int64_t uptime;
    const char *boot_id; /* identifies this boot; a static string */
};

struct clock_reading clock_reading_now(void);
