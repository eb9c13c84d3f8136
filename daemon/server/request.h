/* A request whose reply has to wait. It is the first member of each handler's own struct. */
#pragma once

#include "daemon/requests/handlers.h"

#define REQUEST_TOO_LATE "the deadline passed before the request could start"

struct request_kind {
    size_t size;
    /*
     * Looks at how things stand, and replies if it can. Runs when its timer fires, when its client
     * goes, and whenever the dispatcher wakes, so it must not mind being early. May be NULL.
     */
    void (*resume)(struct request *request);
    void (*release)(struct request *request); /* may be NULL */
};

struct request {
    TAILQ_ENTRY(request) link;
    const struct request_kind *kind;
    struct client *client;
    uint64_t id, started_ns, deadline_ns;
    uv_timer_t timer;
    bool answered;
    bool delays_shutdown; /* it may need an executor to put its client's data back */
};

uint64_t request_deadline_ns(const Ovd__Request *message);

/* Zeroed beyond the struct request. It is freed some time after its reply. */
void *request_new(const struct incoming *in, const struct request_kind *kind);

/* One of these two, once, ends a request. The result is that of client_reply. */
bool request_reply(struct request *request, Ovd__Reply *reply, int fd);
void request_fail(struct request *request, const struct error *why);

/* Has it resumed at this time or at its deadline, whichever is first. */
void request_wait(struct request *request, uint64_t until_ns);

/* The last moment to stop waiting for something optional and still answer in time. */
uint64_t request_last_call_ns(const struct request *request);

/* Whether its client has gone or its deadline has passed. */
bool request_is_abandoned(const struct request *request);
void request_fail_late(struct request *request);

/* Cancels and fails an abandoned request whose job has not started. Otherwise waits. */
void request_watch_job(struct request *request, struct executor *executor, struct job *job);

/* True if a denial or a fault report is on its way to the disk, and a reply should wait for it. */
bool request_awaits_store(struct request *request);

bool request_any_delays_shutdown(const struct daemon *daemon);

/* Those of one client, or of all if that is NULL. */
void request_resume_all(struct daemon *daemon, const struct client *client);
