/* Requests to the running daemon. */
#pragma once

#include "client/lib/control.h"
#include "client/ovctl/cli.h"

/* The caller closes *client. */
int remote_connect(const struct cli *cli, ovd_client **client, struct error *err);

/* Passes on libovd's result, with its message. */
int remote_check(int rc, struct error *err);

/* Connects, asks, and hangs up. *answer is the reply's member `body` as JSON; the caller frees it.
 */
int remote_ask(const struct cli *cli, Ovd__Request *request, const char *body, json_t **answer,
               struct error *err);

/* Gives the member `body` of a reply as JSON, or an error if the reply holds something else. */
int remote_unwrap(const ProtobufCMessage *reply, const char *body, json_t **answer,
                  struct error *err);

int remote_list_overrides(const struct cli *cli, json_t **answer, struct error *err);
