/* Requests to the running daemon. */
#pragma once

#include "client/lib/control.h"
#include "client/lib/request.h"
#include "client/ovctl/cli.h"

/* How long to wait for a daemon that the command can do without. */
#define REMOTE_QUICK_ANSWER_MS 1000

/* The caller closes *client. */
int remote_connect(const struct cli *cli, ovd_client **client, struct error *err);

/* Returns `rc`, a result of libovd's. If that is an error, copies libovd's message to *err. */
int remote_check(int rc, struct error *err);

/* Connects, sends the request, and disconnects. The caller frees *answer, the reply's body. */
int remote_ask(const struct cli *cli, Ovd__Request *request, json_t **answer, struct error *err);

/* As remote_ask, on a connection that stays open. */
int remote_call(const struct cli *cli, ovd_client *client, Ovd__Request *request, json_t **answer,
                struct error *err);

/* Gives the member `body` of a reply as JSON, or an error if the reply holds something else. */
int remote_unwrap(const ProtobufCMessage *reply, const char *body, json_t **answer,
                  struct error *err);

int remote_list_overrides(const struct cli *cli, json_t **answer, struct error *err);
int remote_status(const struct cli *cli, json_t **answer, struct error *err);

/* The shape classes that the daemon knows, the most recently seen first. */
int remote_activity(const struct cli *cli, json_t **shapes, struct error *err);

/* A new list with the first device of each model in a status. A verdict holds for a whole model. */
json_t *remote_one_of_each_model(const json_t *status);
