/* Asking the daemon for a lease. */
#pragma once

#include "client/lib/connection.h"
#include "client/lib/lease/lease.h"

/* A daemon that says nothing for this long counts as frozen, however long the caller would wait. */
#define ASK_PATIENCE_MS 2000

/* No wait for a verdict starts with less time left, or a busy daemon would seem frozen. */
#define ASK_LEAST_WAIT_MS 500

struct ask_terms {
    bool wait;      /* for a verdict */
    bool capturing; /* so no code may be loaded */
};

/* Shows the daemon the ledger, unless this connection has. A client_attempt. */
int ask_enrol(struct task *task, struct connection *connection, void *unused);

/*
 * Fills a new lease with the daemon's answer, and puts it in the cache. It fails, and leaves the
 * lease as it was, only for want of a daemon. The lock must not be held.
 */
int ask_for(struct task *task, struct lease *lease, struct ask_terms terms);
