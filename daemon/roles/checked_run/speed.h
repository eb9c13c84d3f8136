/* Whether an override is clearly slower than the reference: a pure function of their times. */
#pragma once

#include "daemon/children/executor/check_report.h"

#define SPEED_MAX_PAIRS 15

/* Starts as zeros. Each pair is timed one straight after the other. */
struct speed {
    double kernel_us[SPEED_MAX_PAIRS], reference_us[SPEED_MAX_PAIRS];
    int pairs;
    bool is_rough; /* the tensors were aliases, which a cache holds better than real ones */
};

/* Leaves `bytes` at 0. There must be a pair. */
struct check_timing speed_judge(const struct speed *speed);

/* A bad verdict is stored, so it takes more evidence than a good one. */
bool speed_needs_more(const struct speed *speed);
