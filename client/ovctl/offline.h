/*
 * Requests that need no running daemon. ovctl starts `ovd --role offline` for each, so that the
 * daemon's own code answers them.
 */
#pragma once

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
