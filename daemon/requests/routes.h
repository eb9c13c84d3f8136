/* The table that leads from each kind of request to its handler. */
#pragma once

#include "daemon/server/server.h"

/* Sets server->routes. The handlers need the server's context to be the monitor. */
void routes_install(struct server *server);
