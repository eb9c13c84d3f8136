/*
 * Sends a request and waits for its reply, and waits for runs that timed out to end (to "settle").
 *
 * No thread of libovd's own reads replies. One of the waiting threads reads them for all.
 * When it has its own reply, or its time is up, it wakes another to take over.
 */
#pragma once

#include "client/lib/connection.h"

struct exchange_args {
    Ovd__Request *request;                  /* its id and deadline are filled in */
    int request_fd;                         /* to send with it, or -1; the caller keeps it */
    const struct exchange_buffers *buffers; /* for a run; otherwise NULL */

    /* The caller owns both after a success. The descriptor is negative if none came. */
    Ovd__Reply *reply;
    int reply_fd;
};

/*
 * Sends a request and waits for its reply. An error reply, or one of the wrong kind, becomes an
 * error code. May return CONNECTION_RETIRED. The caller must hold the connection.
 */
int exchange_perform(struct api_call *api, struct connection *connection,
                     struct exchange_args *args);

/* Waits until no unsettled run names any of `buffers`. With NULL, waits for every unsettled run. */
int exchange_settle(struct api_call *api, const struct exchange_buffers *buffers);
