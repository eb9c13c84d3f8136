/*
 * Queues a trial for each shape class that lacks a proof, runs one at a time on each device, and
 * stores the result as a proof or a denial.
 */
#pragma once

#include "daemon/children/trial.h"
#include "daemon/dispatch/choose.h"
#include "daemon/dispatch/known_call.h"

/* Past this many, a shape stays untried until a later request finds room. */
#define TRIAL_QUEUE_MAX_TRIALS 256

/* The proof of a candidate that has a variant, or NULL. The candidate owns it. */
Ovd__Proof *trial_queue_proof(struct call_candidate *candidate);

/* For a candidate whose kernel is compiled: ready, on trial, untried, or backing off. */
enum candidate_state trial_queue_state(struct call_candidate *candidate,
                                       uint64_t request_started_ns, const char **detail);

/* Queues the trial of a candidate that is CANDIDATE_UNTRIED. */
void trial_queue_add(struct call_candidate *candidate);

/*
 * Starts each trial whose turn has come, or drops it if `is_wanted` says no. `busy` comes with a
 * flag for each device that is kept for a guard, and is overwritten.
 */
void trial_queue_advance(struct dispatcher *dispatcher, bool busy[MACHINE_MAX_DEVICES],
                         bool (*is_wanted)(const struct call_candidate *candidate));

/* Whether a guard must wait for the device: a trial runs there, or waits and is the next to. */
bool trial_queue_claims(const struct dispatcher *dispatcher, const struct device *device);

/* Calls `add` with the cause of each trial that lately could not be run. */
void trial_queue_list_problems(const struct dispatcher *dispatcher,
                               void (*add)(void *context, const char *problem), void *context);
