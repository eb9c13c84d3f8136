/* Each client's command line, read once from /proc. */
#pragma once

#include "daemon/server/request.h"

/* Reads, in the background, the command of each client that lacks one. */
void command_read_missing(struct daemon *daemon);

/* True if the request should wait a moment for this client's command. It is then resumed. */
bool command_awaited(struct request *request, const struct client *client);
