/*
 * One socket to the daemon, with the requests that are in flight on it. One thread at a time may
 * write to it, and one may read.
 *
 * A connection that can take no more requests is retired, and the client makes a new one. A retired
 * connection stays open while an op that was sent on it may still be running. Only its end-of-file,
 * together with the exit of the executors that ran its ops, proves that nothing can write any more.
 */
#pragma once

#include "client/lib/api_call.h"
#include "client/lib/client.h"
#include "client/lib/executor_pidfds.h"
#include "client/lib/request.h"

/* A result that is not an error: nothing was sent, so send the request on a new connection. */
#define CONNECTION_RETIRED 1

#define EXCHANGE_MAX_BUFFERS 32

/* The serials of the buffers that a run names. */
struct exchange_buffers {
    size_t count;
    uint64_t serials[EXCHANGE_MAX_BUFFERS];
};

enum exchange_state {
    EXCHANGE_SENDING,
    EXCHANGE_WAITING,
    EXCHANGE_FINISHED,  /* a reply or end-of-file came, which its thread has yet to see */
    EXCHANGE_UNSETTLED, /* a run whose caller gave up, and which may still write */
};

/* One request in flight on a connection. exchange.c creates it and moves it through its states. */
struct exchange {
    LIST_ENTRY(exchange) link;
    uint64_t id;
    enum exchange_state state;
    pthread_cond_t wake; /* signalled when it finishes, or its thread is to read next */
    Ovd__Reply *reply;
    int fd;
    struct exchange_buffers buffers;
};

struct connection {
    LIST_ENTRY(connection) link;
    ovd_client *client;
    uint64_t serial;
    int socket;
    unsigned holds;
    bool sending;   /* a thread is writing to the socket */
    bool receiving; /* a thread is reading it, and owns `reader` and `executors` meanwhile */
    bool garbled;   /* a frame was malformed, so input is skipped until end-of-file */
    bool enrolled;  /* for leases: see lease/ask.c */
    _Atomic uint64_t *token; /* points into the ledger, once a thread has begun to enrol */
    struct frame_reader reader;
    struct executor_pidfds executors;
    struct error end_reason; /* code 0 unless the cause is known */
    LIST_HEAD(, exchange) exchanges;
    uint64_t *releases; /* ids of buffers whose release is yet to be sent */
    size_t release_count;
};

/* Makes the socket, but does not connect it. The caller holds *connection, and must drop it. */
int connection_create(struct api_call *api, struct connection **connection);

/* Reference counting. The last drop frees a connection that is retired and has no exchange. */
struct connection *connection_hold(struct connection *connection);
void connection_drop(struct connection *connection);

/* Stops new requests from using the connection. Those in flight can still get their replies. */
void connection_retire(struct connection *connection);

/* Frees the exchange, with any reply and descriptor that it still holds. */
void connection_remove_exchange(struct exchange *exchange);

/* Frees all of a client's connections, in any state. For ovd_close, and for a forked child. */
void connection_destroy_all(ovd_client *client);

/* Any result but 0 means that the daemon will never act on the request. */
int connection_send(struct api_call *api, struct connection *connection,
                    const Ovd__Request *request, int fd);

/*
 * Reads one frame. No other thread may be receiving. Returns 0, with *reply NULL if the frame was
 * unreadable; ERR_TIMEOUT; or ERR_DISCONNECTED at end-of-file. The caller owns *reply and *fd.
 */
int connection_receive(struct api_call *api, struct connection *connection, Ovd__Reply **reply,
                       int *fd);

/* Asks the daemon to release a buffer, at once or when the socket has room. Never waits. */
void connection_release_later(struct connection *connection, uint64_t buffer_id);
