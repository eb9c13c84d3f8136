/* Gets a call's lease from the cache, or from the daemon if the cached one is missing or stale. */
#pragma once

#include "client/lib/lease/lease.h"

/*
 * The caller must drop *lease. It is NULL, and *result is set to declined, if the stream is being
 * captured and the cache has no leased kernel for the key. Takes the lock itself.
 */
int obtain_lease(struct api_call *api, const struct ovd_call *call, const struct call_key *key,
                 const struct call_device_ops *device_ops, struct lease **lease,
                 struct ovd_call_result *result);
