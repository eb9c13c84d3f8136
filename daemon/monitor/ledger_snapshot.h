/* A copy of what a client's ledger holds. The client may write anything there, at any time. */
#pragma once

#include "daemon/store/store.h"
#include "proto/ledger.h"

/* A reader yields to the loop after the ledger that takes it past this many records. */
#define LEDGER_SNAPSHOT_RECORDS_PER_TURN 1024

struct ledger_snapshot {
    uint64_t token;
    size_t count;
    struct ledger_record *list; /* the caller frees it; texts end in NUL, but are not sanitized */
};

/* Whether a descriptor will do for a ledger. */
int ledger_snapshot_check(int fd, struct error *err);

/* Copies a ledger that has passed the check. A descriptor of -1 gives no records. */
struct ledger_snapshot ledger_snapshot_read(int fd);

/* The proof of the record's class, or NULL. The caller frees it with frame_free. */
Ovd__Proof *ledger_snapshot_proof(const struct ledger_record *record, struct store *proofs);
