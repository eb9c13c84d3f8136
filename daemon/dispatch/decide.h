/* Gathers what `choose` needs for an entry, and sets going the work that its answer calls for. */
#pragma once

#include "daemon/dispatch/call_candidate.h"

/* Every pointer lasts until control returns to the loop. */
struct decision {
    struct policy_match match;
    size_t count;
    struct attempt *attempts[REGISTRY_MAX_OVERRIDES];
    struct candidate candidates[REGISTRY_MAX_OVERRIDES];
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
    char denial[DENIAL_ID_BYTES];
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

/* Starts nothing. */
void decide(struct entry *entry, uint64_t request_started_ns, struct decision *decision);

/* The same, for a call to be served: starts planning, compiling and trials, in the background. */
void decide_and_start(struct entry *entry, uint64_t request_started_ns,
                      struct preferences preferences, struct decision *decision);

/* Takes the next step for entries whose requests may have stopped waiting. */
void decide_pursue(struct dispatcher *dispatcher);

void decide_outcome(const struct decision *decision, struct outcome *outcome);

/* Makes the reference the one that serves, because of `override`, which may be NULL. */
void decide_fall_back(struct outcome *outcome, const struct override *override, const char *reason,
                      const char *detail, const char *denial);

/* Borrows from both arguments. */
Ovd__Outcome decide_message(struct outcome *outcome, const struct device *device);
