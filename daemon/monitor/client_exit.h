/*
 * Reads the ledger of a client that is leaving, and reports the faults that it met in leased
 * kernels. One that died inside a host kernel is reported too, unless something else ended it.
 */
#pragma once

#include "daemon/monitor/monitor.h"

void client_exit_start(struct monitor *monitor);

/* For a connection that is ending. Counts its last calls, and closes its ledger. */
void client_exit_collect(struct client *client);

/* The same for every client that has hung up, though the loop may not have noticed yet. */
void client_exit_collect_all(struct server *server);

/* Concludes each death whose cause is known by now, or every one if the server is stopping. */
void client_exit_settle(struct monitor *monitor);
