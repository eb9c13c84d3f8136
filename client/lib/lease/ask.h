/* Asks the daemon for leases, after enrolling the connection for them. */
#pragma once

#include "client/lib/connection.h"
#include "client/lib/lease/lease.h"

/* A daemon that says nothing for this long counts as frozen, however long the caller would wait. */
#define ASK_SILENCE_LIMIT_MS 2000

/*
 * The least time left in which to start a wait for a verdict. With less, a daemon that is only busy
 * would seem frozen.
 */
#define ASK_LEAST_WAIT_MS 500

struct ask_options {
    uint64_t flags;              /* enum ovd_call_flag */
    bool capturing;              /* a graph is being captured, so no code may be loaded */
    const struct ovd_call *call; /* for its may_load and is_interrupted; may be NULL */
};

/*
 * Enrols the connection, if it is not enrolled yet: sends the daemon the ledger, and gets the
 * generation and a fault file in return. It is a connector_attempt.
 */
int ask_enrol(struct api_call *api, struct connection *connection, void *unused);

/*
 * Fills a new lease with the daemon's answer, which may be to decline, and puts it in the cache.
 * Fails, and leaves the lease as it was, only if no daemon answers. The lock must not be held.
 */
int ask_for(struct api_call *api, struct lease *lease, struct ask_options options);

/*
 * Asks whether the lease's kernel is still free of denials. If so, returns true and sets
 * *generation to the generation in which that holds. The lock must not be held.
 */
bool ask_if_allowed(struct api_call *api, struct lease *lease, uint64_t *generation);
