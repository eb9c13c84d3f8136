/* Chooses what serves a request: a pure function of each candidate's status. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum candidate_state {
    CANDIDATE_PREPARING,   /* its plan, or whether its code is cached, is not known yet */
    CANDIDATE_UNSUPPORTED, /* its planner declined */
    CANDIDATE_DENIED,
    CANDIDATE_UNWANTED, /* it applies, but the caller's own kernel beats it and those after it */
    CANDIDATE_NEW,      /* it applies, and has to be compiled */
    CANDIDATE_COMPILING,
    CANDIDATE_UNTRIED, /* it is compiled, and has to be proven */
    CANDIDATE_ON_TRIAL,
    CANDIDATE_STALLED, /* its work failed through no fault of its own, and is backing off */
    CANDIDATE_BLOCKED, /* the same, and a retry is unlikely to do better */
    CANDIDATE_READY,
};

/* Whether it is on its way through a compile and a trial. */
static inline bool choose_is_unproven(enum candidate_state state)
{
    return state >= CANDIDATE_NEW && state <= CANDIDATE_ON_TRIAL;
}

struct candidate_status {
    enum candidate_state state;
    const char *denial_reason; /* for CANDIDATE_DENIED */
};

/* Each int is an index into the candidates, or CHOICE_NONE. */
struct choice {
    int serves;         /* CHOICE_NONE: the reference */
    const char *reason; /* NULL if the first candidate that applies serves */
    int passed_over;    /* the candidate that the reason is about */
    int prepare;        /* the first that could yet serve and is CANDIDATE_PREPARING */
    int advance;        /* the one to compile and prove, or to wait for */
};

#define CHOICE_NONE (-1)

/*
 * The candidates are in the policy's order, best first. `reference_only` says that there are none
 * because the policy wants none, and not because the op has none.
 */
struct choice choose(const struct candidate_status *statuses, size_t count, bool reference_only);

/* Why a candidate does not serve. NULL if it is ready. */
const char *choose_reason(const struct candidate_status *status);

/* The state as an explanation gives it. No explanation has CANDIDATE_UNWANTED. */
const char *choose_state_name(enum candidate_state state);
