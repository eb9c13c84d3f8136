/* Turns the daemon's Lease message into a struct lease. */
#pragma once

#include "client/lib/lease/lease.h"
#include "ovd.pb-c.h"

/*
 * Fills in all but the lease's kernels and its ledger record. ERR_UNSUPPORTED if the message has
 * something that this library cannot run, as one from a newer daemon may.
 */
int lease_decode(struct lease *lease, const Ovd__Lease *message, struct error *err);

/* Gives zeros for NULL. */
struct ovd_guard_settings lease_decode_settings(const Ovd__Settings *message);
