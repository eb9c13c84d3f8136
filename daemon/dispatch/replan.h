/*
 * A denial from live data outlasts every edit that leaves the kernel's code and plan as they were,
 * because a new trial would not find the failure again. To tell whether the plan has changed, the
 * call that failed is given to the installed planner.
 */
#pragma once

#include "daemon/dispatch/known_call.h"

/* Denials store this hash, so changing how it is made changes the store's format. */
void replan_hash(const struct ovd_plan *plan, char hash[DIGEST_TEXT_BYTES]);

enum replan_result {
    REPLAN_ASKED,   /* the dispatcher wakes when the planner has answered */
    REPLAN_UNKNOWN, /* the planner has failed, or was not to be asked */
    REPLAN_SAME,
    REPLAN_CHANGED,
};

/*
 * Compares a denial's plan with the override's plan for the same call. With REPLAN_SAME, *variant
 * is that call's variant, valid until control returns to the loop.
 */
enum replan_result replan(struct dispatcher *dispatcher, const struct override *override,
                          const struct device *device, const Ovd__Denial *denial, bool may_ask,
                          const struct variant **variant);
