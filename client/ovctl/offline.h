/* Work that needs no daemon goes to `ovd --role offline`, so that the daemon's own code does it. */
#pragma once

#include "client/ovctl/cli.h"
#include "offline.pb-c.h"

/* Like remote_ask. The request's override folders are set from --overrides. */
int offline_ask(const struct cli *cli, Ovd__OfflineRequest *request, const char *body,
                json_t **answer, struct error *err);

/* The same, but with no --overrides, it takes the folders of a daemon that answers quickly. */
int offline_ask_like_daemon(const struct cli *cli, Ovd__OfflineRequest *request, const char *body,
                            json_t **answer, struct error *err);
