/* Asking the daemon for a lease. */
#pragma once

#include "client/lib/connection.h"
#include "client/lib/lease/lease.h"

/* A daemon that says nothing for this long counts as frozen, however long the caller would wait. */
#define ASK_PATIENCE_MS 2000

/* No wait for a verdict starts with less time left, or a busy daemon would seem frozen. */
#define ASK_LEAST_WAIT_MS 500

struct ask_terms {
    uint64_t flags;              /* enum ovd_call_flag */
    bool capturing;              /* so no code may be loaded */
    const struct ovd_call *call; /* whose callbacks are to be asked, or NULL */
};

/* Shows the daemon the ledger, unless this connection has. A client_attempt. */
int ask_enrol(struct task *task, struct connection *connection, void *unused);

/*
 * Fills a new lease with the daemon's answer, and puts it in the cache. It fails, and leaves the
 * lease as it was, only for want of a daemon. The lock must not be held.
 */
int ask_for(struct task *task, struct lease *lease, struct ask_terms terms);

/*
 * Whether the daemon says that a lease's kernel is not denied. If so, sets the generation that this
 * holds for. The lock must not be held.
 */
bool ask_if_allowed(struct task *task, struct lease *lease, uint64_t *generation);
