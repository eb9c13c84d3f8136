/* A connected client: who it is, what it owns, and how to reply to it. */
#pragma once

#include "daemon/children/descriptors.h"
#include "daemon/dispatch/buffer.h"
#include "daemon/server/server.h"

#define CLIENT_MAX_REQUESTS 256
#define CLIENT_HELLO_TIMEOUT_MS 10000
#define CLIENT_COMMAND_BYTES 256
#define CLIENT_AUTHOR_BYTES 96

struct client {
    LIST_ENTRY(client) link;
    struct server *server;
    struct shared_fd socket;
    struct channel *channel; /* NULL once dropped; the struct stays until its requests end */
    uv_timer_t hello_timer;
    uint64_t serial; /* from 1, in order of arrival */
    struct ucred peer;
    char command[CLIENT_COMMAND_BYTES]; /* empty until it has been read, or if it cannot be */
    bool greeted, watches, has_command;
    bool in_operator_slot;    /* it came when the daemon was full; see admission.h */
    bool wants_client_slot;   /* it has tried to add a buffer, enrol or run */
    uint64_t last_request_ns; /* when it connected, or last sent a request */
    bool unsettled; /* an executor that cannot be stopped may still write to its buffers */
    unsigned request_count, unanswered; /* a request is freed a moment after its reply */
    struct buffer **buffers;            /* BUFFER_SLOTS of them */
    struct ledger_count *ledger_counts; /* how far each of the ledger's records has been counted */
    size_t counted_records;
    LIST_HEAD(, isolated_count) isolated_counts; /* see isolated_calls.h */
    size_t imported;                             /* denials imported since the last import event */
    uint64_t token;                              /* 0 until it has enrolled */
    int ledger; /* the ledger's memfd; -1 before it enrols and after it leaves */
};

/* Whether it is root or the daemon's user. `action` completes "may ..." in the error. */
bool client_is_privileged(const struct client *client);
int client_check_privilege(const struct client *client, const char *action, struct error *err);

/* Names who made a change, as in "ann (uid 0)". `name` is the client's claim. Returns `out`. */
char *client_describe_author(const struct client *client, const char *name,
                             char out[CLIENT_AUTHOR_BYTES]);

/* Whether it may be told of this user's processes. */
bool client_may_see(const struct client *client, uid_t user);

/*
 * Both do nothing if the client has gone. The caller keeps `fd`, which may be -1. If there is no
 * room to send the descriptor, the client gets ERROR_LIMIT in place of the reply, and the result is
 * false.
 */
bool client_reply(struct client *client, uint64_t id, Ovd__Reply *reply, int fd);
void client_refuse(struct client *client, uint64_t id, const struct error *why);

/*
 * Takes a descriptor to hold for a client, and moves it into the range of numbers kept for buffers.
 * Returns the new descriptor, or ERR_LIMIT.
 */
int client_keep_descriptor(int fd, struct error *err);

/*
 * Sends the client a pidfd of the executor, if it asked for that in its hello and this executor is
 * new to it. Call it before the executor gets the client's run.
 */
void client_send_watch(struct client *client, const struct executor *executor);

/*
 * Closes the socket and frees the client, if it has been dropped and has no request left. Not
 * sooner, because end of file tells a client that nothing runs on its buffers any more.
 */
void client_release_if_done(struct client *client);

/* A reply with one member of its body set, as in REPLY(STATUS, status, &status). */
#define REPLY(CASE, member, value)                                   \
    (&(Ovd__Reply){PROTOBUF_C_MESSAGE_INIT(&ovd__reply__descriptor), \
                   .body_case = OVD__REPLY__BODY_##CASE, .member = (value)})
