/*
 * One socket to the daemon, and the turns that threads take at writing and reading it.
 *
 * A connection that can take no more requests is retired, and the client makes another. It stays
 * open for as long as an op sent on it may be running, since its end-of-file, with the exit of the
 * executors that it watches, is the proof that nothing can write any more.
 */
#pragma once

#include "client/lib/client.h"
#include "client/lib/executor_pidfds.h"

/* Not an error: nothing was sent, and the request is for a new connection. */
#define CONNECTION_RETIRED 1

struct connection {
    LIST_ENTRY(connection) link;
    ovd_client *client;
    uint64_t serial;
    int socket;
    unsigned holds;
    bool sending,
        receiving; /* roles; `reader` and `watch` belong to the thread that is receiving */
    bool garbled;  /* frames can no longer be told apart, so only the end is of use */
    bool enrolled;
    _Atomic uint64_t *token; /* the ledger's, from when a thread begins to enrol */
    struct frame_reader reader;
    struct watch watch;
    struct error fate; /* why it is ending, if more is known than that it did */
    LIST_HEAD(, exchange) exchanges;
    uint64_t *unwanted; /* ids of buffers that the daemon is yet to be told to release */
    size_t unwanted_count;
};

/* The socket is not connected yet. The caller holds the result. */
int connection_create(struct task *task, struct connection **connection);

/* A held connection is never freed. The last drop frees one that is retired and has no exchange. */
struct connection *connection_hold(struct connection *connection);
void connection_drop(struct connection *connection);

void connection_retire(struct connection *connection);

/* Whatever their state. For closing, and for a forked child. */
void connection_destroy_all(ovd_client *client);

/* Any result but 0 means that the daemon will never act on the request. */
int connection_send(struct task *task, struct connection *connection, const Ovd__Request *request,
                    int fd);

/*
 * Reads one frame. No other thread may be receiving. Returns 0, with *reply NULL if the frame was
 * unreadable; ERR_TIMEOUT; or ERR_DISCONNECTED at end-of-file. The caller owns *reply and *fd.
 */
int connection_receive(struct task *task, struct connection *connection, Ovd__Reply **reply,
                       int *fd);

/* Has the daemon release a buffer, now or when the socket has room. Never waits. */
void connection_release_later(struct connection *connection, uint64_t buffer_id);
