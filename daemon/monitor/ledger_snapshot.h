/* A copy of what a client's ledger holds. The client may write anything there, at any time. */
#pragma once

#include "daemon/store/store.h"
#include "proto/ledger.h"

/* A turn of the loop ends with the ledger that takes it past this many. */
#define RECORDS_PER_TURN 1024

struct records {
    uint64_t token;
    size_t count;
    struct ledger_record *list; /* the caller frees it; each text ends in NUL, but is not clean */
};

/* Whether a descriptor will do for a ledger. */
int records_check(int fd, struct error *err);

/* For one that has passed the check. -1 has no records. */
struct records records_read(int fd);

/* The proof of its class, or NULL. The caller frees it with frame_free. */
Ovd__Proof *records_proof(const struct ledger_record *record, struct store *proofs);
