/*
 * Chooses the cases of a trial, one after another. A case is a call of the class, a round of data
 * and a placement in memory. This file runs nothing.
 */
#pragma once

#include "daemon/children/executor/check_report.h"
#include "kernels/contract/call.h"

#define TRIAL_CASES_MAX_COUNTS 384
#define TRIAL_CASE_NOTE_BYTES 96

struct trial_case {
    struct call call;
    /* Only the fields that choose the data, the placement and the runs are set. */
    struct check_options options;
    /* How the call differs from the requested one, besides its token count. May be empty. */
    char note[TRIAL_CASE_NOTE_BYTES];
    /* It has the requested sizes, so the trial cannot do without it for lack of room. */
    bool is_required;
};

struct trial_cases {
    struct trial_case current;
    /* The token counts that have passed. The first is the requested one. */
    int64_t counts[TRIAL_CASES_MAX_COUNTS];
    size_t count_count;
    int64_t least_tokens, most_tokens;

    /* The rest is private to trial_cases.c. */
    const struct trial_costs *costs;
    struct ovd_parameter requested_scalars[OVD_MAX_SCALARS];
    struct call base;    /* what the cases vary */
    int64_t below, top;  /* the class has the counts above `below`, up to `top` */
    int64_t search_from; /* where the search for the largest count that can run has got to */
    double kernel_us;    /* the override's time on the requested call */
    unsigned stage, step;
    unsigned stage_runs; /* the cases of this stage that were sent to the device */
    double stage_us;     /* and their estimated cost */
    unsigned next_round;
};

/* Makes the first case current, which is the requested call itself. */
void trial_cases_start(struct trial_cases *cases, const struct call *requested,
                       enum backend backend);

/* Records that the current case has passed. `kernel_us` counts only if it was timed. */
void trial_cases_passed(struct trial_cases *cases, double kernel_us);

/* Records that the current case did not fit in memory, or if `timed_out`, in time. */
void trial_cases_too_large(struct trial_cases *cases, bool timed_out);

/* Makes the next case current. False if the trial is complete. */
bool trial_cases_next(struct trial_cases *cases);
