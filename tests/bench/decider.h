/*
 * Runs the supervisor's dispatcher inside the benchmark, to time decisions with no socket in the
 * way. It uses the policy and the state folder of a daemon that has been stopped.
 */
#pragma once

#include "daemon/dispatch/decide.h"
#include "tests/bench/subject.h"

/* Starts as zeros, and lasts as long as the process. */
struct decider {
    struct dispatcher dispatcher;
    struct call call; /* the call that the daemon was set up to serve */
    struct outcome outcome;
};

/* Returns once an override serves the call. main() must handle --role, as it starts children. */
void decider_open(struct decider *decider, const struct subject *subject);

/* Decides as for a run. `afresh` first voids the cached policy match and search for denials. */
void decider_decide(struct decider *decider, bool afresh);
