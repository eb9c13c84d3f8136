/* Puts the socket, its lock and the generation file back if they are removed or replaced. */
#pragma once

#include "daemon/server/server.h"

/* Starts the periodic check. The server must be listening. */
void socket_repair_start(struct server *server);

/* Accepts a server whose check never started. */
void socket_repair_stop(struct server *server);

/* Rewrites a missing or changed generation file. Fails if there is none to give a client. */
int socket_repair_generation(struct server *server, struct error *err);
