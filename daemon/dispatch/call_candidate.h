/* Whether one override can serve one known call: its bans and denials, its plan, code and proof. */
#pragma once

#include "daemon/dispatch/choose.h"
#include "daemon/dispatch/known_call.h"

/* Sets *detail to the status in words, valid until control returns to the loop. */
struct candidate_status call_candidate_status(struct call_candidate *candidate,
                                              uint64_t request_started_ns, const char **detail);

/* True if a ban or a denial covers the candidate. What the policy merely refuses does not count. */
bool call_candidate_is_denied(struct call_candidate *candidate);

/* For CANDIDATE_PREPARING: as prepare_plan, but drops the query if it stops being of use. */
void call_candidate_prepare(struct call_candidate *candidate, bool may_blame);
