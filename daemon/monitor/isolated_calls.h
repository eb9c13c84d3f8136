/*
 * Counts the isolated calls of guards towards clearing reports of hangs. Such calls run in the
 * client's own worker, so they show only in its ledger. Each count begins when the daemon tells the
 * client to isolate the class, which leaves out the leased calls that came before.
 */
#pragma once

#include "daemon/dispatch/guard_call.h"
#include "daemon/monitor/ledger_snapshot.h"
#include "daemon/server/client.h"

/* Adds the client's new isolated calls of this class to its report, which may clear that. */
void isolated_calls_add(struct client *client, const struct guard_call *call);

/* Starts or stops counting the client's calls of this class. */
void isolated_calls_watch(struct client *client, const struct guard_call *call, bool is_isolated);

/* For a client that is leaving: adds its last calls of every class, and stops counting. */
void isolated_calls_finish(struct client *client, const struct ledger_snapshot *snapshot);
