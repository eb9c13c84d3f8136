/* The time by two clocks: the date, which can be set, and the time since boot, which cannot. */
#pragma once

#include <stdint.h>

struct moment {
    int64_t date; /* seconds since 1970 */
    int64_t uptime;
    const char *boot_id; /* lasts for good */
};

struct moment moment_now(void);
