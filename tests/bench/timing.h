/* Timing a plan, and a plain copy, on each back end. Times are medians of nine, in microseconds. */
#pragma once

#include "kernels/call.h"

#define TIMING_REPEATS 9

struct subject {
    const struct call *call;
    void *const *data; /* each operand in host memory; timing leaves the outputs there */
    const struct ovd_plan *plan;
    int code_fd; /* -1 for the reference */
};

struct timing {
    void (*open)(const char *device); /* may be NULL */
    double (*time_plan)(const struct subject *subject);
    double (*time_copy)(uint64_t bytes);
};

extern const struct timing timing_host, timing_cuda;
