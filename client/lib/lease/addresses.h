/* The memory of a call: what the caller gave, and what its `allocate` gives. No lock. */
#pragma once

#include "client/lib/lease/lease.h"

/* The daemon has checked all else, but it never sees the addresses. */
int addresses_check(struct task *task, const struct lease *lease, const struct ovd_call *call);

/* Each tensor's, in the call's order. It allocates, so the call must be past declining. */
int addresses_gather(struct task *task, const struct lease *lease, const struct ovd_call *call,
                     void **addresses);

/* For the output with this index, or for OVD_WORKSPACE. */
int addresses_allocate(struct task *task, const struct ovd_call *call, int tensor, uint64_t bytes,
                       void **address);
