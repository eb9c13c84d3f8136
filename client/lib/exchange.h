/*
 * Requests in flight: matching replies to the threads that wait for them, and settling.
 *
 * The library has no thread of its own. One of the waiting threads reads for all, and wakes
 * another to take over when it has its own reply or its time is up.
 */
#pragma once

#include "client/lib/connection.h"

#define EXCHANGE_MAX_BUFFERS 32

/* The serials of the buffers that a run names. */
struct exchange_buffers {
    size_t count;
    uint64_t serials[EXCHANGE_MAX_BUFFERS];
};

struct exchange_terms {
    Ovd__Request *request;                  /* its id and deadline are filled in */
    int request_fd;                         /* or -1; stays the caller's */
    const struct exchange_buffers *buffers; /* or NULL */

    /* The caller owns both after a success. The descriptor is negative if none came. */
    Ovd__Reply *reply;
    int reply_fd;
};

/*
 * Sends a request and waits for its reply, which has the right body or becomes an error. May
 * return CONNECTION_RETIRED. The caller holds the connection.
 */
int exchange_perform(struct task *task, struct connection *connection,
                     struct exchange_terms *terms);

/* Waits until no unsettled run names one of `buffers` or, given NULL, until there is none. */
int exchange_settle(struct task *task, const struct exchange_buffers *buffers);

/* Settles what can be settled without waiting, so that dead connections do not pile up. */
void exchange_sweep(ovd_client *client);

/* Whether some thread still wants a reply on this connection. */
bool exchange_any_awaited(const struct connection *connection);

void exchange_destroy_all(struct connection *connection);
