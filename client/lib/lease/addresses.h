/* The addresses of a call's tensors, given by the caller or by its `allocate`. Needs no lock. */
#pragma once

#include "client/lib/lease/lease.h"

/*
 * Checks that inputs have data, and that outputs overlap nothing. The daemon checks the rest of a
 * call, but never sees its addresses.
 */
int addresses_check(struct api_call *api, const struct lease *lease, const struct ovd_call *call);

/*
 * Gives each tensor's address, in the call's order. It allocates missing outputs, so call it only
 * once the call can no longer be declined.
 */
int addresses_gather(struct api_call *api, const struct lease *lease, const struct ovd_call *call,
                     void **addresses);

/* Calls the caller's `allocate` for the output with index `tensor`, or for OVD_WORKSPACE. */
int addresses_allocate(struct api_call *api, const struct ovd_call *call, int tensor,
                       uint64_t bytes, void **address);
