/*
 * The state of the Unix socket's server: its clients and their open requests. The server knows no
 * kind of request by its meaning. Start-up gives it the routes and hooks that do.
 */
#pragma once

#include "daemon/dispatch/dispatcher.h"
#include "daemon/server/listener.h"

struct client;

/* A request as it arrives. */
struct incoming {
    struct client *client;
    const Ovd__Request *message; /* valid only until the handler returns */
    int fd;                      /* -1 if none came. A handler that keeps it sets this to -1. */
};

/*
 * A handler that fails has sent nothing, and the server replies with the error. One that succeeds
 * has replied, or has made a `struct request` that will.
 */
typedef int request_handler(struct incoming *in, struct error *err);

struct request_route {
    request_handler *handle;
    const char *privilege; /* the action, if only root and the daemon's user may ask for it */
    bool needs_exits; /* the answer must reflect every client that had exited before the request */
};

struct server {
    /* Set by start-up. */
    struct dispatcher *dispatcher;
    const struct request_route *routes; /* indexed by a request's body_case */
    size_t route_count;
    void (*client_leaving)(struct client *client); /* before it is told anything */
    void (*collect_exits)(struct server *server);  /* before a route with `needs_exits` */
    void *context;                                 /* for the handlers and the hooks */
    uint64_t client_memory_bytes;
    uint64_t spin_window_ns;

    struct listener listener;
    uv_timer_t repair_timer;
    struct error repair_problem; /* why the socket's path cannot be taken back, if it is lost */

    LIST_HEAD(, client) clients; /* those that are connected, newest first */
    unsigned client_count;       /* also counts those that have gone but still have requests */
    uint64_t client_serial;
    bool reading_command;
    TAILQ_HEAD(, request) requests;

    bool stopping;
    uv_idle_t spin;
    uint64_t spin_until_ns;
};

/* For a server whose first group of fields is set. */
void server_init(struct server *server);

/* Keeps the loop polling for a moment, because the next step of a call is likely to come soon. */
void server_stay_awake(struct server *server);
