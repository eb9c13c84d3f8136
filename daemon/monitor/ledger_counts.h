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

/*
 * For a client that has just enrolled. Skips the calls in its ledger, which are from an earlier
 * connection.
 */
void ledger_counts_begin(struct client *client);

/* Adds the calls in a snapshot of the client's ledger that have not been counted yet. */
void ledger_counts_add(struct client *client, const struct ledger_snapshot *snapshot);

#define LEDGER_COUNTS_FROM_THE_START UINT64_MAX

/*
 * Reads and adds as many ledgers as suit one turn of the loop. True once `cursor` has passed all.
 */
bool ledger_counts_step(struct monitor *monitor, uint64_t *cursor);
