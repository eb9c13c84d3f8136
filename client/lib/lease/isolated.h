/* An isolated call on the caller's own memory: copies go through a buffer of the daemon's. */
#pragma once

#include "client/lib/lease/lease.h"

/*
 * Runs the lease's form on these addresses, which are in the call's order. If the daemon fails it,
 * *result declines and the outputs are as they were. Takes the lock itself.
 */
int isolated_run(struct task *task, const struct lease *lease, void *const *addresses, void *stream,
                 struct ovd_call_result *result);

/* Whether it is worth trying. If not, *result declines. */
bool isolated_can_run(struct task *task, const struct lease *lease, const struct ovd_call *call,
                      struct ovd_call_result *result);
