/*
 * A request whose reply has to wait. Its handler makes it the first member of a struct of its own,
 * and gives a `resume` function, which is called until it replies.
 */
#pragma once

#include "daemon/server/client.h"

#define REQUEST_TOO_LATE "the deadline passed before the request could start"

struct request;

struct request_kind {
    size_t size;
    /*
     * Replies if it can, and otherwise goes on waiting. It runs when the request's timer fires,
     * when its client goes, and whenever the dispatcher wakes, so it must allow for running early.
     * May be NULL.
     */
    void (*resume)(struct request *request);
    /* Frees what the handler's struct owns; may be NULL. */
    void (*release)(struct request *request);
};

struct request {
    TAILQ_ENTRY(request) link;
    const struct request_kind *kind;
    struct client *client;
    uint64_t id, started_ns, deadline_ns;
    uv_timer_t timer;
    bool answered;
    bool delays_shutdown; /* it may need an executor to restore its client's outputs */
};

/* CLOCK_NEVER if the message has none. */
uint64_t request_deadline_ns(const Ovd__Request *message);

/* Allocates kind->size bytes, with the handler's part zeroed. Freed soon after the reply. */
void *request_new(const struct incoming *in, const struct request_kind *kind);

/* Exactly one call of one of these ends a request. The result is that of client_reply. */
bool request_reply(struct request *request, Ovd__Reply *reply, int fd);
void request_fail(struct request *request, const struct error *why);

/* Resumes the request at this time or at its deadline, whichever is first. */
void request_wait(struct request *request, uint64_t until_ns);

/* The latest time to wait for something optional, such as a compile, and still reply in time. */
uint64_t request_wait_limit_ns(const struct request *request);

/* Whether its client has gone or its deadline has passed. */
bool request_is_abandoned(const struct request *request);
void request_fail_late(struct request *request);

/*
 * True if a denial or a fault report is still being written, in which case the request will be
 * resumed. A reply that tells of one must wait, or a crash could lose what the client was told.
 */
bool request_awaits_store(struct request *request);

bool request_any_delays_shutdown(const struct server *server);

/* Resumes the unanswered requests of one client, or of all if `client` is NULL. */
void request_resume_all(struct server *server, const struct client *client);
