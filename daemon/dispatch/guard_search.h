/* Finds the classes of one user's guard that have a proof, a denial, a trial or a backoff. */
#pragma once

#include "daemon/dispatch/guard_call.h"

#define GUARD_SEARCH_MAX_CLASSES 256

struct guard_search {
    /* It has no identity. Its shape has the value that stands for each key of the pattern. */
    struct guard_call asked;
    struct op_filter pattern;
};

/*
 * Gives a call of each class that the pattern matches, with the newest first. Classes that differ
 * only in the guard's identity are listed apart. Returns their count.
 */
size_t guard_search_run(struct dispatcher *dispatcher, const struct guard_search *search,
                        struct guard_call calls[GUARD_SEARCH_MAX_CLASSES]);
