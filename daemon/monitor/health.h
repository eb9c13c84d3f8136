/* What is wrong with the daemon: devices that make no progress, and lesser problems. */
#pragma once

#include "daemon/monitor/monitor.h"

#define HEALTH_MAX_PROBLEMS 32

/* Why the device with this index is unhealthy, or "". Returns `out`. */
char *health_of_device(const struct monitor *monitor, int index, char out[FAILURE_DETAIL_BYTES]);

/* What makes the daemon degraded. The texts last until control returns to the loop. */
struct health_problems {
    char *list[HEALTH_MAX_PROBLEMS];
    size_t count;
};

struct health_problems health_problems(const struct monitor *monitor);
