/*
 * What has served one form in each of the caller's steps, so that a step which is computed again
 * gets the same kernel. All of it is under the client's lock.
 */
#pragma once

#include "client/lib/lease/lease.h"

/* Changes of kernel that are remembered. A step before them all gets the oldest. */
#define PINS_LIMIT 16

struct pin {
    uint64_t first_step;
    struct lease *lease;    /* held */
    uint64_t generation;    /* under which the lease is known not to be denied */
    uint64_t changed_until; /* steps up to this one began with a kernel that has been taken away */
};

struct pins {
    uint64_t last_step;
    size_t count;
    struct pin each[PINS_LIMIT]; /* oldest first */
};

/* NULL if the step is later than any that has had the form. `pins` may be NULL. */
struct pin *pins_find(struct pins *pins, uint64_t step);

/* For such a step. Makes *place if need be, and gives NULL if there is no memory for that. */
struct pin *pins_add(struct pins **place, uint64_t step, struct lease *lease);

/* Has a pin's steps use another lease. */
void pins_replace(const struct pins *pins, struct pin *pin, struct lease *lease);

/* Accepts NULL. */
void pins_destroy(struct pins *pins);
