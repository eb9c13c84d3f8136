/* Checks what a client reports of its guard, and stores it as a proof, a denial or a backoff. */
#pragma once

#include "daemon/dispatch/guard_decide.h"

#define GUARD_NOTES_LIMIT_BYTES (8 << 10)

/* Past this many, a new denial takes the place of the user's oldest. */
#define GUARD_DENIALS_MAX_PER_USER 4096

/* Past this, a new script takes the place of the user's oldest. Their denials stay. */
#define GUARD_SCRIPTS_LIMIT_BYTES_PER_USER (16 << 20)

/*
 * `holder` is the sender's connection. The verdict ends its turn for that class, unless the verdict
 * is invalid or is of a failure in service.
 */
int guard_verdict_record(struct dispatcher *dispatcher, uint64_t holder,
                         const struct guard_call *call, const Ovd__Verdict *verdict,
                         struct error *err);

/* If the policy refuses the kernel as slower and no denial says so yet, stores one. */
void guard_verdict_record_refusal(struct dispatcher *dispatcher, const struct guard_call *call,
                                  struct guard_decision *decision);
