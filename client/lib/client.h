/*
 * A client: its buffers, its connections, its leases, and the lock over them all.
 *
 * Nothing blocks with the lock held. A thread that must block claims a role (connecting, sending,
 * receiving or registering), and lets go of the lock meanwhile; others wait for the role on a
 * condition, under their own deadlines. Internal functions expect the lock unless they say not.
 */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <sys/queue.h>

#include "client/lib/api_call.h"
#include "client/lib/endpoint.h"

struct connection;
struct lessee;

struct ovd_client {
    LIST_ENTRY(ovd_client) link; /* fork.c's */
    pthread_mutex_t lock;
    pthread_cond_t changed; /* a role is free, or a call has been settled */
    bool connecting;
    struct connection *current; /* the one that takes new requests, or NULL */
    LIST_HEAD(, connection) connections;
    LIST_HEAD(, ovd_buffer) buffers;
    uint64_t last_serial; /* numbers connections, requests and buffers */
    struct lessee *lessee;

    /* Each is constant once the daemon has been found. */
    struct dial_target target;
    Ovd__Reply *welcome;
};

/*
 * Calls `attempt` on a connection, made if need be, and again on a new one for as long as it
 * returns CONNECTION_RETIRED. Takes the lock itself.
 */
typedef int client_attempt(struct task *task, struct connection *connection, void *context);
int client_perform(struct task *task, client_attempt *attempt, void *context);
