/*
 * Where requests come in. Accepts each connection, checks each message against the protocol and
 * the limits, and passes it to its handler in server->routes.
 */
#pragma once

#include "daemon/server/server.h"

/* Makes a client of a newly accepted socket, which it takes. */
void connection_accept(struct server *server, int socket);

/* Disconnects every client. Their requests may still take some turns of the loop to end. */
void connection_drop_all(struct server *server);
