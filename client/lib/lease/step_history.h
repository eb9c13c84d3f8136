/*
 * Records which lease served one call key in each of the caller's steps (see ovd_call.step), so
 * that a recomputed step gets the same kernel. All of it is under the client's lock.
 */
#pragma once

#include "client/lib/lease/lease.h"

/* The most ranges that are kept. A step that is older than all of them gets the oldest. */
#define STEP_HISTORY_LIMIT 16

/* Steps that had the same kernel: from `first_step` until the next range's. */
struct step_range {
    uint64_t first_step;
    struct lease *lease;    /* held */
    uint64_t generation;    /* the last in which its kernel was known not to be denied */
    uint64_t changed_until; /* steps up to this one first had another kernel, since revoked */
};

struct step_history {
    uint64_t last_step;
    size_t count;
    struct step_range ranges[STEP_HISTORY_LIMIT]; /* oldest first */
};

/* The range that holds `step`, or NULL if it is later than `last_step`. `history` may be NULL. */
struct step_range *step_history_find(struct step_history *history, uint64_t step);

/*
 * Records the lease of a step that is later than `last_step`. Allocates *place if that is NULL, and
 * returns NULL if there is no memory.
 */
struct step_range *step_history_add(struct step_history **place, uint64_t step,
                                    struct lease *lease);

/* Gives the steps of a range another lease. */
void step_history_replace(const struct step_history *history, struct step_range *range,
                          struct lease *lease);

/* Accepts NULL. */
void step_history_destroy(struct step_history *history);
