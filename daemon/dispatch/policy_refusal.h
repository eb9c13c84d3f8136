/*
 * Finds why the policy refuses an override that has not failed: it is nondeterministic, is PTX,
 * needs too much local memory, or is slower than the reference. This is worked out at each
 * decision, so editing the policy lifts it. The denial that is stored for it is only a record.
 *
 * A plan that does not fit its kernel's parameters is refused here too, since that also needs no
 * launch. No policy allows it, and its denial binds like that of a failure.
 */
#pragma once

#include "daemon/dispatch/known_call.h"

/* For a candidate that has a variant. Sets its `refusal`, and its `denial` if one is stored. */
bool policy_refusal_find(struct call_candidate *candidate);

/* Stores a denial for the candidate's refusal, if it has a refusal and none is stored. */
void policy_refusal_record(struct call_candidate *candidate);
