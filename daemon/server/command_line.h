/* Each client's command line, read once from /proc. */
#pragma once

#include "daemon/server/request.h"

/* Reads, in the background, the command of each client that lacks one. */
void command_line_read_missing(struct server *server);

/* True if the request should wait a moment for this client's command line. It will be resumed. */
bool command_line_awaited(struct request *request, const struct client *client);
