/* Finding the lease for a call that belongs to a step: see ovd_call.step. Takes the lock. */
#pragma once

#include "client/lib/lease/lease.h"

/* As obtain_lease. Sets OVD_RESULT_OUTDATED and OVD_RESULT_CHANGED in result->flags. */
int step_obtain_lease(struct task *task, const struct ovd_call *call, const struct form *form,
                      const struct site_kind *kind, struct lease **lease,
                      struct ovd_call_result *result);
