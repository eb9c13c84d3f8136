/* Connects a client to its daemon when a request needs that, and again if the connection ends. */
#pragma once

#include "client/lib/connection.h"

/*
 * Calls `attempt` on the current connection, and connects first if there is none. Repeats that for
 * as long as `attempt` returns CONNECTION_RETIRED. Takes the lock itself, and holds it for
 * `attempt`.
 */
typedef int connector_attempt(struct api_call *api, struct connection *connection, void *context);
int connector_perform(struct api_call *api, connector_attempt *attempt, void *context);
