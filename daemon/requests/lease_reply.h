/* The steps that the answers to requests for leases share, whether of an op or of a guard. */
#pragma once

#include "daemon/dispatch/route.h"
#include "daemon/server/request.h"

#define LEASE_RECHECK_PENDING_MS 100

/* The `recheck_ms` for something that ends at this date. */
uint32_t lease_reply_ms_until(int64_t expires);

/*
 * Fits an isolated route to the client and the device, and updates the outcome. The client may keep
 * a lease under a provisional report. On a GPU in exclusive-process mode the call is declined: no
 * other process could start beside the caller, and each call would pay to find that out.
 */
struct route lease_reply_isolate(const struct client *client, struct route route,
                                 const struct override *override, const char *class_id,
                                 const struct device *device, struct outcome *outcome);

/*
 * True while a lease waits for a new proof to reach the disk, in which case the request will be
 * resumed. If this daemon died first, the next would ignore a fault in the lease, as it reports
 * faults only for proven classes. On a GPU, a caller that did not ask to `wait` is not held up.
 * Start *until_ns at 0.
 */
bool lease_reply_awaits_proof(struct request *request, bool wait, uint64_t *until_ns);

/* Completes the lease, records the decision in the activity table, and ends the request. */
void lease_reply_send(struct request *request, Ovd__Lease lease, const struct shape *shape,
                      const struct device *device, struct outcome *outcome, int fd);
