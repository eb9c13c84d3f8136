/* Runs a call of ovd_dispatch in the daemon, on copies of its tensors in a staging buffer. */
#pragma once

#include "client/lib/lease/lease.h"

/*
 * If the call cannot run isolated, or the daemon fails it, *result is set to declined. Nothing has
 * then been allocated, and the outputs are as they were. Takes the lock itself.
 */
int isolated_run(struct api_call *api, const struct lease *lease, const struct ovd_call *call,
                 struct ovd_call_result *result);
