/* Leases that libovd makes without the daemon: for an op's reference, or to check its contract. */
#pragma once

#include "client/lib/lease/lease.h"

/*
 * Finds or makes the lease of a key whose purpose is CALL_KEY_FOR_REFERENCE or CALL_KEY_FOR_CHECK.
 * Fails if the call breaks the op's contract. Even then, the caller must drop a lease that was put
 * in *lease. Takes the lock itself.
 */
int reference_obtain_lease(struct api_call *api, const struct call_key *key,
                           const struct call_device_ops *device_ops, struct lease **lease);
