/*
 * Which connections the daemon takes. Past the places for clients, it has a few for operators:
 * connections of root or its own user, which may ask and order anything but hold nothing.
 */
#pragma once

#include "daemon/server/client.h"

/* For a connection that is already in the daemon's list. ERR_LIMIT if clients have no place for it.
 */
int admission_check_client(const struct client *client, struct error *err);

/* Whether a connection that was refused a client's place may have an operator's. */
bool admission_allows_operator(const struct client *client);

/* The connection that must go so that `newcomer` has an operator's place. NULL if none need go. */
struct client *admission_choose_evicted(const struct client *newcomer);
