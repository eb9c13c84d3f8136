/* A connection: its handshake, its rights, and what it owns. */
#pragma once

#include "daemon/children/descriptors.h"
#include "daemon/daemon.h"

#define CLIENT_MAX_CLIENTS DESCRIPTORS_MAX_CLIENTS
#define CLIENT_MAX_BUFFERS 1024
#define CLIENT_MAX_REQUESTS 256
#define CLIENT_HELLO_TIMEOUT_MS 10000
#define CLIENT_COMMAND_BYTES 256

struct client {
    LIST_ENTRY(client) link;
    struct daemon *daemon;
    struct shared_fd socket;
    struct channel *channel; /* NULL once it has gone; it then lives on only for its requests */
    uv_timer_t hello_timer;
    uint64_t serial; /* from 1, in order of arrival */
    struct ucred peer;
    char command[CLIENT_COMMAND_BYTES]; /* empty until it has been read, or if it cannot be */
    bool greeted, watches, has_command;
    bool in_operator_place;  /* see admission.h */
    bool wants_client_place; /* it has asked for what only a client may hold */
    uint64_t heard_ns;       /* when it connected, or last sent a request */
    bool unsettled;          /* an executor that cannot be stopped may still write to its buffers */
    unsigned request_count, unanswered; /* a request lives a moment longer than its reply */
    struct buffer **buffers;            /* CLIENT_MAX_BUFFERS slots */
    struct tally *tallies;              /* by the ledger's records; see harvest.h */
    size_t tally_count;
    size_t imported; /* denials that no event has told of yet */
    uint64_t token;  /* 0 until it has enrolled */
    int ledger;      /* -1 until then, and again once it has gone */
};

/* Takes the socket. */
void client_accept(struct daemon *daemon, int socket);
void client_drop_all(struct daemon *daemon);

/* Root or the daemon's user. `deed` completes "may ..." in the error. */
bool client_is_privileged(const struct client *client);
int client_check_privilege(const struct client *client, const char *deed, struct error *err);

/* Whether it may be told of this user's processes. */
bool client_may_see(const struct client *client, uid_t user);

/*
 * Each does nothing if the client has gone. The caller keeps `fd`, which may be -1. If there is no
 * room to send that, the client gets ERROR_LIMIT in place of the reply, and the result is false.
 */
bool client_reply(struct client *client, uint64_t id, Ovd__Reply *reply, int fd);
void client_refuse(struct client *client, uint64_t id, const struct error *why);

/* Takes a descriptor to hold for a client. Returns the one to hold in its place, or ERR_LIMIT. */
int client_keep_descriptor(int fd, struct error *err);

/* Before an executor gets a run of this client's: lets the client see when that process is gone. */
void client_introduce(struct client *client, const struct executor *executor);

void client_request_ended(struct client *client);

/* A reply with one member of its body set, as in REPLY(STATUS, status, &status). */
#define REPLY(CASE, member, value)                                   \
    (&(Ovd__Reply){PROTOBUF_C_MESSAGE_INIT(&ovd__reply__descriptor), \
                   .body_case = OVD__REPLY__BODY_##CASE, .member = (value)})
