/* Where one override stands on one problem, and the steps that take it towards serving. */
#pragma once

#include "daemon/dispatch/choose.h"
#include "daemon/dispatch/known_call.h"

/* *detail says it in words, and lasts until control returns to the loop. */
struct candidate attempt_view(struct attempt *attempt, uint64_t request_started_ns,
                              const char **detail);

/* By a ban or a denial, whatever else the policy says. */
bool attempt_is_denied(struct attempt *attempt);

/* Starts the next step for CANDIDATE_PREPARING. Unless `may_blame`, its failure denies nothing. */
void attempt_prepare(struct attempt *attempt, bool may_blame);

const struct override *attempt_override(const struct attempt *attempt);
