/* Leased and declined calls. Clients count them in their ledgers, which are read on demand. */
#pragma once

#include "daemon/monitor/ledger_snapshot.h"
#include "daemon/server/client.h"

/* How far one of a ledger's records has been counted. */
struct tally {
    char class_id[sizeof((struct ledger_record *)0)->class_id];
    uint64_t calls;
};

/* For a client that has just enrolled: what its ledger holds is from an earlier connection. */
void harvest_begin(struct client *client);

/* Adds the calls that are new in a copy of its ledger to the daemon's activity. */
void harvest_records(struct client *client, const struct records *records);

#define HARVEST_FROM_THE_START UINT64_MAX

/* Does so for as many clients as suit a turn of the loop. True if `cursor` has passed them all. */
bool harvest_step(struct daemon *daemon, uint64_t *cursor);
