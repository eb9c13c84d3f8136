/* An isolated call on the caller's own memory: copies go through a buffer of the daemon's. */
#pragma once

#include "client/lib/lease/lease.h"

/*
 * If it cannot be done, or the daemon fails it, *result declines: nothing has been allocated, and
 * the outputs are as they were. Takes the lock itself.
 */
int isolated_run(struct task *task, const struct lease *lease, const struct ovd_call *call,
                 struct ovd_call_result *result);
