/* Choosing what serves a request: a pure function of what is known of each candidate. */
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
    CANDIDATE_STALLED, /* held up by the machine's trouble, and not due for another try */
    CANDIDATE_BLOCKED, /* the same, and the next try is not likely to do better */
    CANDIDATE_READY,
};

/* Whether it is on its way through a compile and a trial. */
static inline bool choose_is_unproven(enum candidate_state state)
{
    return state >= CANDIDATE_NEW && state <= CANDIDATE_ON_TRIAL;
}

struct candidate {
    enum candidate_state state;
    const char *denial_reason; /* for CANDIDATE_DENIED */
};

/* Each index is into the candidates, or CHOICE_NONE. */
struct choice {
    int serves;         /* CHOICE_NONE: the reference */
    const char *reason; /* NULL if the first candidate that applies serves */
    int passed_over;    /* the candidate that the reason is about */
    int prepare;        /* the first that could yet serve and is CANDIDATE_PREPARING */
    int advance;        /* the one to compile and prove, or to wait for */
};

#define CHOICE_NONE (-1)

/* `reference_only` tells a policy that wants no override from an op that has none. */
struct choice choose(const struct candidate *candidates, size_t count, bool reference_only);

/* Why a candidate does not serve. NULL if it is ready. */
const char *choose_reason(const struct candidate *candidate);
