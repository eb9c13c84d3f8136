/* The trials that shape classes are waiting for, one at a time on each device, and their proofs. */
#pragma once

#include "daemon/children/trial.h"
#include "daemon/dispatch/choose.h"
#include "daemon/dispatch/known_call.h"

/* Past this many, a shape stays untried until a later request finds room. */
#define PROVING_MAX_QUEUED 256

/* Each takes an attempt that has a variant. The proof is the attempt's, and may be NULL. */
Ovd__Proof *proving_proof(struct attempt *attempt);

/* For one whose code is ready. */
enum candidate_state proving_state(struct attempt *attempt, uint64_t request_started_ns,
                                   const char **detail);

/* For CANDIDATE_UNTRIED. */
void proving_ask(struct attempt *attempt);

/* Starts each trial whose turn has come. */
void proving_advance(struct dispatcher *dispatcher);

/* Has the class with this id tried anew. */
void proving_forget(struct dispatcher *dispatcher, const char *id);

/* Why each trial that was lately put off could not be held. */
void proving_list_problems(const struct dispatcher *dispatcher,
                           void (*add)(void *context, const char *problem), void *context);
