/*
 * Decides which connections get a slot. Beyond the slots for clients there are a few for operators,
 * so that root and the daemon's user can still reach a full daemon. A connection in an operator's
 * slot may send any request, except to add a buffer, enrol or run.
 */
#pragma once

#include "daemon/server/client.h"

/* ERR_LIMIT if there is no client's slot for it. It must be in the server's list already. */
int admission_check_client(const struct client *client, struct error *err);

/* Whether a connection that was refused a client's slot may have an operator's. */
bool admission_allows_operator(const struct client *client);

/* The connection to drop so that `newcomer` gets an operator's slot. NULL if one is free. */
struct client *admission_choose_evicted(const struct client *newcomer);
