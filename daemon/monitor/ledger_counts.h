/*
 * Adds leased and declined calls to the activity table. The daemon does not see such calls: clients
 * count them in their ledgers, which are read when somebody asks for figures.
 */
#pragma once

#include "daemon/monitor/ledger_snapshot.h"
#include "daemon/monitor/monitor.h"

/* How far one of a ledger's records has been counted. */
struct ledger_count {
    char class_id[sizeof((struct ledger_record *)0)->class_id];
    uint64_t calls;
};

/* For a client that has just enrolled: skips its ledger's calls from earlier connections. */
void ledger_counts_begin(struct client *client);

/* Adds the calls in a snapshot of the client's ledger that have not been counted yet. */
void ledger_counts_add(struct client *client, const struct ledger_snapshot *snapshot);

/* Adds as many ledgers as suit one turn of the loop. Start *cursor at 0. True when done. */
bool ledger_counts_step(struct monitor *monitor, uint64_t *cursor);
