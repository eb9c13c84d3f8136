/*
 * One trial, from the supervisor's side: picks the token counts to run, has each planned, and gives
 * each to a trial executor as one exam. The daemon and `ovctl override check` both use it.
 */
#pragma once

#include "daemon/children/executor/executor.h"
#include "daemon/children/planner.h"
#include "daemon/policy/policy.h"
#include "ovd.pb-c.h"

/* The requested count, or as many as fit, and the two edges of its class. */
#define TRIAL_MAX_SIZES 3

/* Everything that these point to must last until the trial has finished. */
struct trial_order {
    struct executor *executor; /* one with `for_trials` set */
    struct planner *planner;
    struct shared_fd *code;
    const struct ovd_problem *problem;
    const struct ovd_plan *plan; /* for that problem */
    uint64_t memory_bytes, launch_timeout_ms;
};

struct trial_record {
    int64_t tokens[TRIAL_MAX_SIZES];
    size_t size_count;
    bool shrunk;
    struct check_timing timing; /* of the first size */
};

struct trial {
    struct trial_order order;
    /* `failure` is NULL if it passed, has no reason if it could not be held, and is borrowed. */
    void (*finished)(struct trial *trial, const struct failure *failure);
    struct trial_record record;

    /* The rest is the trial's own. */
    struct question question;
    struct job job;
    struct call call; /* the size in hand */
    struct ovd_plan plan;
    struct failure too_large;
    size_t steps;  /* taken since the first size */
    int64_t inset; /* of the low edge, from the top of the class below */
    bool interrupted;
};

/* Set `order` and `finished` first. `finished` runs once, and may do so before this returns. */
void trial_start(struct trial *trial);

/* The record's part of a Proof, which borrows from it. */
Ovd__Proof trial_proof(struct trial_record *record);

/* Whether a policy turns down an override for what its manifest declares. If so, fills *failure. */
bool trial_too_unsteady(const struct override *override, const struct policy_settings *settings,
                        struct failure *failure);

/* Whether a policy turns down a kernel that has passed, for its speed. If so, fills *failure. */
bool trial_too_slow(const Ovd__Proof *proof, const struct policy_settings *settings,
                    struct failure *failure);
