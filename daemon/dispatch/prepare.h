/*
 * Starts the work that a candidate needs before its trial: loading or compiling the planner, asking
 * it for a plan, and loading or compiling the kernel. Each step wakes the dispatcher when it ends.
 */
#pragma once

#include "daemon/dispatch/known_call.h"

/*
 * Starts the next step towards having a plan and knowing whether its kernel is cached. A planner's
 * fault makes a denial only if `may_blame`. `still_wanted` may be NULL, and otherwise can withdraw
 * the query when its turn comes.
 */
void prepare_plan(struct call_candidate *candidate, bool may_blame,
                  bool (*still_wanted)(struct plan_query *query));

/* Compiles the kernel of a planned candidate, unless that has begun. A fault makes a denial. */
void prepare_kernel(struct call_candidate *candidate);
