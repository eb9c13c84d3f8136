/* Whether an override is clearly slower than the reference: a pure function of their times. */
#pragma once

#include "daemon/children/executor/check_report.h"

#define SPEED_MAX_PAIRS 15

/* Starts as zeros. A pair is one run of the override, and one of the reference straight after. */
struct speed {
    double kernel_us[SPEED_MAX_PAIRS], reference_us[SPEED_MAX_PAIRS];
    int pairs;
    bool is_rough; /* the tensors were aliases, which caches hold better than real ones */
};

/* Needs at least one pair. Leaves the result's `bytes` at 0. */
struct check_timing speed_judge(const struct speed *speed);

/* Whether to time another pair. A verdict of `slower` denies the override, so it takes more. */
bool speed_needs_more(const struct speed *speed);
