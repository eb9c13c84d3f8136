/*
 * Decides what serves a call: gathers each candidate's status, lets `choose` pick, and starts the
 * planning, compile or trial that a better candidate needs.
 */
#pragma once

#include "daemon/dispatch/call_candidate.h"

/* The arrays run in parallel, best first. Pointers are valid until control returns to the loop. */
struct decision {
    struct policy_match match;
    size_t count;
    struct call_candidate *candidates[REGISTRY_MAX_OVERRIDES];
    struct candidate_status statuses[REGISTRY_MAX_OVERRIDES];
    const char *details[REGISTRY_MAX_OVERRIDES];
    bool reference_only;
    const char *why_none; /* in words, if there is no candidate */
    struct choice choice;
};

/* What a reply says of a decision. Strings that do not apply are empty. */
struct outcome {
    char served_by[OVERRIDE_NAME_BYTES];
    char reason[32];
    char detail[OVERRIDE_NAME_BYTES + FAILURE_DETAIL_BYTES + 2];
    char rule[POLICY_RULE_NAME_BYTES];
    char denial[STORE_ID_BYTES];
};

/* What one request adds to the policy. */
struct preferences {
    /* Overrides that a caller's own kernel beats. They count only under `use: auto`. */
    char **unwanted;
    size_t unwanted_count;
    char *only;         /* the one override that may serve, or NULL */
    bool repeatable;    /* the choice among shipped overrides must not depend on measured times */
    bool holds_context; /* the caller has a context of its own on the device */
};

#define PREFERENCES_NONE ((struct preferences){0})

/* Decides with no preferences, and starts no compile or trial. */
void decide(struct known_call *known, uint64_t request_started_ns, struct decision *decision);

/*
 * Decides for a call that is to be served, and starts the next step of the background work. That
 * work goes on after the request has been answered.
 */
void decide_and_start(struct known_call *known, uint64_t request_started_ns,
                      struct preferences preferences, struct decision *decision);

/* Takes the next step for every known call whose work is in progress. */
void decide_advance(struct dispatcher *dispatcher);

/* False if the override was denied, replaced or dropped from the policy while its trial waited. */
bool decide_wants_trial(const struct call_candidate *candidate);

void decide_outcome(const struct decision *decision, struct outcome *outcome);

/* Changes the outcome so that the reference serves, because of `override`, which may be NULL. */
void decide_fall_back(struct outcome *outcome, const struct override *override, const char *reason,
                      const char *detail, const char *denial);

/* The message points into both arguments. */
Ovd__Outcome decide_message(struct outcome *outcome, const struct device *device);
