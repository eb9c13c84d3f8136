/* A copy of what a client's ledger holds. The client may write anything there, at any time. */
#pragma once

#include "base/error.h"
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
