/*
 * One trial, as the supervisor sees it. It has each case planned, and sends it to a trial executor
 * as one checked run. The daemon and `ovctl override check` both use it.
 */
#pragma once

#include "daemon/children/executor/executor.h"
#include "daemon/children/footprint.h"
#include "daemon/children/planner.h"
#include "daemon/children/proof_coverage.h"
#include "daemon/children/trial_cases.h"
#include "daemon/policy/policy.h"

/* What to test. Everything that these point to must last until the trial has finished. */
struct trial_params {
    struct executor *executor; /* one with `for_trials` set */
    struct planner *planner;
    struct shared_fd *code;
    const struct ovd_problem *problem;
    const struct ovd_plan *plan; /* for that problem */
    uint64_t memory_bytes, launch_timeout_ms;
    uint64_t seed;    /* varies the generated data */
    bool timing_only; /* end after the first case, which proves too little to serve on */
};

/* What has passed. */
struct trial_record {
    /* The requested token count, and then the least and the most, if those are others. */
    int64_t tokens[3];
    size_t size_count; /* of `tokens`; 0 until the whole trial has passed */
    uint32_t cases, token_counts;
    struct check_timing timing; /* of the requested call */
    struct proof_coverage coverage;
    /* The requested call did not fit in memory or in time. A smaller one of its class might. */
    bool too_large;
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
    struct trial_cases cases;
    struct footprint footprint; /* of the code */
    struct ovd_plan plan;       /* for the current case */
    /*
     * A kernel that has faulted against unmapped memory runs the case again, to find the tensor: at
     * first with none against it, and then with one at a time. This is the fault, and that buffer.
     */
    struct failure fault;
    int suspect;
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
