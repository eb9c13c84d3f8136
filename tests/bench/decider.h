/* The supervisor's deciding, in this process, on the policy and state of a subject that is stopped.
 */
#pragma once

#include "daemon/dispatch/decide.h"
#include "tests/bench/subject.h"

/* Starts as zeros, and lasts as long as the process. */
struct decider {
    struct dispatcher dispatcher;
    struct call call; /* the subject's */
    struct outcome outcome;
};

/* Returns once an override serves the call. The program must play the daemon's --role. */
void decider_open(struct decider *decider, const struct subject *subject);

/* What the supervisor does to decide a run. With `afresh`, as after a new policy and a new denial.
 */
void decider_decide(struct decider *decider, bool afresh);
