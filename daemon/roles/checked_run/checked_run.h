/*
 * A checked run executes an override on guarded memory, and checks it for stray writes and wrong
 * results. A trial does so on generated data, and also checks determinism and speed. An audit does
 * so on a copy of a client's call.
 *
 * Both fail with CHILD_FAULT and report->finding if the override is wrong, and with CHILD_REFUSED
 * and report->no_room if the tensors do not fit. For both, execution->launch_context must point to
 * a struct check_request.
 */
#pragma once

#include "daemon/roles/checked_run/check_request.h"

/* Checks one case of a trial. It ignores execution->operands. */
int checked_run_trial(const struct execution *execution, Ovd__ChildVerdict *verdict,
                      struct error *err);

/* Pass this to a back end's `run` in place of its `launch`. The outputs change only on success. */
backend_launch checked_run_audit;
