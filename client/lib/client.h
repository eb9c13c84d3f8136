/*
 * The state of a client: its buffers, connections and leases, and the one lock over them all.
 *
 * No thread blocks while it holds the lock. To connect, send, receive or register a buffer, a
 * thread sets a flag that says so, and releases the lock for as long as it blocks. Other threads
 * wait on `changed` for that flag to clear, each under its own deadline.
 *
 * Throughout libovd, an internal function expects the lock to be held unless its header says not.
 */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <sys/queue.h>

#include "client/lib/endpoint.h"
#include "ovd.h"

struct connection;
struct client_leases;

struct ovd_client {
    LIST_ENTRY(ovd_client) link; /* in fork.c's list of all clients */
    pthread_mutex_t lock;
    pthread_cond_t changed; /* such a flag has cleared, or a run has been settled */
    bool connecting;
    struct connection *current; /* the connection for new requests, or NULL */
    LIST_HEAD(, connection) connections;
    LIST_HEAD(, ovd_buffer) buffers;
    uint64_t last_serial;         /* the last number given to a connection, a request or a buffer */
    struct client_leases *leases; /* the state of ovd_dispatch */

    /* Constant once the first connection has been made. */
    struct endpoint endpoint;
    Ovd__Reply *welcome;
};
