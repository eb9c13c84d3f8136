/*
 * A denial from live data outlasts every edit that leaves the kernel's code and plan as they were.
 * To tell whether the plan has, the call that failed is given to today's planner.
 */
#pragma once

#include "daemon/dispatch/known_call.h"

/* Denials store it, so to change how it is made is to change the store's format. */
void replan_hash(const struct ovd_plan *plan, char hash[DIGEST_TEXT_BYTES]);

enum replan_result {
    REPLAN_ASKED,   /* the dispatcher wakes when the planner has answered */
    REPLAN_UNKNOWN, /* the planner has failed, or was not to be asked */
    REPLAN_SAME,
    REPLAN_CHANGED,
};

/* With REPLAN_SAME, *variant is the one that the call has now, until control returns to the loop.
 */
enum replan_result replan(struct dispatcher *dispatcher, const struct override *override,
                          const struct device *device, const Ovd__Denial *denial, bool may_ask,
                          const struct variant **variant);
