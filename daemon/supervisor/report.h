/* Turns what a departing client leaves in its ledger into fault reports. */
#pragma once

#include "daemon/supervisor/client.h"

/* For a connection that is ending, before the client is told anything. It closes the ledger. */
void report_collect(struct client *client);

/* The same for every client that has hung up, though the loop may not have come to that yet. */
void report_catch_up(struct daemon *daemon);
