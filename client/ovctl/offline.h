/*
 * Requests that need no running daemon. ovctl starts `ovd --role offline` for them, so that the
 * daemon's own code answers them.
 */
#pragma once

#include <sys/types.h>

#include "client/ovctl/cli.h"
#include "offline.pb-c.h"

/* A request with one member of its body set, as REQUEST makes one for the daemon. */
#define OFFLINE_REQUEST(CASE, member, value)                                            \
    (&(Ovd__OfflineRequest){PROTOBUF_C_MESSAGE_INIT(&ovd__offline_request__descriptor), \
                            .body_case = OVD__OFFLINE_REQUEST__BODY_##CASE, .member = (value)})

/*
 * As remote_ask. The reply must hold the member named `body`. Sets the request's override folders
 * from --overrides, and its state from any --state.
 */
int offline_ask(const struct cli *cli, Ovd__OfflineRequest *request, const char *body,
                json_t **answer, struct error *err);

/*
 * As offline_ask. But if --overrides was not given and a daemon answers quickly, it uses that
 * daemon's override folders.
 */
int offline_ask_like_daemon(const struct cli *cli, Ovd__OfflineRequest *request, const char *body,
                            json_t **answer, struct error *err);

/* One process of `ovd --role offline`, for a command that has several requests. */
struct offline {
    const struct cli *cli;
    pid_t pid; /* 0 if it has not started */
    int socket;
    bool is_stuck; /* it has failed to answer */
    char **folders;
    size_t folder_count;
    json_t *listing; /* the daemon's overrides, if `folders` borrows from them */
};

/* Takes the folders as offline_ask_like_daemon does. The caller closes it, whatever the result. */
int offline_open_like_daemon(struct offline *offline, const struct cli *cli, struct error *err);

/* As offline_ask. `fd` is sent with the request, unless it is -1. */
int offline_call(struct offline *offline, Ovd__OfflineRequest *request, int fd, const char *body,
                 json_t **answer, struct error *err);

void offline_close(struct offline *offline);
