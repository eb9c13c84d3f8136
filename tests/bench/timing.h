/* Timing a plan, and a plain copy, on each back end. Times are medians of nine, in microseconds. */
#pragma once

#include "kernels/check/op_data.h"
#include "kernels/contract/call.h"

#define TIMING_REPEATS 9

struct subject {
    const struct call *call;
    const struct op_data *data; /* in host memory */
    const struct ovd_plan *plan;
    int code_fd; /* -1 for the reference */
    bool once;   /* no repeats: the time is that of the checked run */
    int rest_ms; /* before each timing, for work whose heat would lower the clock */
};

struct timing {
    void (*open)(const char *device); /* may be NULL */
    /* Calls `check` with the outputs of one run in subject->data, and only then times it. */
    double (*time_plan)(const struct subject *subject, void (*check)(const struct subject *));
    double (*time_copy)(uint64_t bytes);
};

extern const struct timing timing_host, timing_cuda;
