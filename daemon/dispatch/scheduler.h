/*
 * Drives the dispatcher's background work. Whatever finishes (a plan, a compile, a trial, a write
 * to a store) calls dispatcher_wake, and the scheduler then starts the steps that can follow.
 */
#pragma once

#include "daemon/dispatch/dispatcher.h"

/*
 * Completes a dispatcher whose loop, machine, policy, stores and `woken` are set. `scratch` is the
 * compilers' folder, and must outlive the dispatcher.
 */
void scheduler_start(struct dispatcher *dispatcher, const char *scratch,
                     const struct executor_settings *settings);
