/*
 * Gets the lease for a call that names its step (see ovd_call.step), which is the one that equal
 * calls had in that step, unless it has been denied.
 */
#pragma once

#include "client/lib/lease/lease.h"

/* As obtain_lease. Also sets OVD_RESULT_OUTDATED and OVD_RESULT_CHANGED in result->flags. */
int step_obtain_lease(struct api_call *api, const struct ovd_call *call, const struct call_key *key,
                      const struct call_device_ops *device_ops, struct lease **lease,
                      struct ovd_call_result *result);
