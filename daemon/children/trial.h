/*
 * One trial, as the supervisor sees it. It picks the token counts to test, has each planned, and
 * sends each to a trial executor as one checked run. The daemon and `ovctl override check` both use
 * it.
 */
#pragma once

#include "daemon/children/executor/executor.h"
#include "daemon/children/planner.h"
#include "daemon/policy/policy.h"
#include "ovd.pb-c.h"

/* The requested token count (or the largest that fits), and the two edges of its class. */
#define TRIAL_MAX_SIZES 3

/* What to test. Everything that these point to must last until the trial has finished. */
struct trial_params {
    struct executor *executor; /* one with `for_trials` set */
    struct planner *planner;
    struct shared_fd *code;
    const struct ovd_problem *problem;
    const struct ovd_plan *plan; /* for that problem */
    uint64_t memory_bytes, launch_timeout_ms;
};

/* The sizes that have passed. */
struct trial_record {
    int64_t tokens[TRIAL_MAX_SIZES];
    size_t size_count;
    /* The requested size did not fit, so the first size is a smaller one. */
    bool shrunk;
    struct check_timing timing; /* of the first size */
};

struct trial {
    struct trial_params params;
    /*
     * `failure` is borrowed. It is NULL if the override passed. Its reason is NULL if the trial
     * could not be run, which says nothing against the override.
     */
    void (*finished)(struct trial *trial, const struct failure *failure);
    struct trial_record record;

    /* The rest is private to trial.c. */
    struct plan_query question;
    struct job job;
    struct call call; /* the size that is being tested */
    struct ovd_plan plan;
    /* What to report if no size fits. */
    struct failure too_large;
    size_t steps;  /* taken since the first size */
    int64_t inset; /* how far the low edge lies above the top of the class below */
    /* The trial has had its one retry after a trial process died. */
    bool interrupted;
};

/* Set `params` and `finished` first. `finished` runs once, and may do so before this returns. */
void trial_start(struct trial *trial);

/* A Proof with the fields that the record gives. It borrows from the record. */
Ovd__Proof trial_proof(struct trial_record *record);

/* Whether the policy refuses an override that is declared nondeterministic. If so, says why. */
bool trial_refuses_nondeterministic(const struct override *override,
                                    const struct policy_settings *settings,
                                    struct failure *failure);

/* Whether the policy refuses a proven kernel for being slower. If so, says why. */
bool trial_refuses_slower(const Ovd__Proof *proof, const struct policy_settings *settings,
                          struct failure *failure);
