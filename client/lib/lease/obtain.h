/* Finding the lease that is good for a call now, in the cache if that will do. Takes the lock. */
#pragma once

#include "client/lib/lease/lease.h"

/*
 * The caller holds *lease. That is NULL, and *result declines, if the stream is capturing and the
 * cache has nothing that a graph may take.
 */
int obtain_lease(struct task *task, const struct ovd_call *call, const struct form *form,
                 const struct site_kind *kind, struct lease **lease,
                 struct ovd_call_result *result);

/* For a form that is for the reference, or only for a check of the contract. */
int obtain_reference(struct task *task, const struct form *form, const struct site_kind *kind,
                     struct lease **lease);
