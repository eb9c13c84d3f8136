/* A copy of what a client's ledger holds. The client may write anything there, at any time. */
#pragma once

#include "base/error.h"
#include "proto/ledger.h"

struct records {
    uint64_t token;
    size_t count;
    struct ledger_record *list; /* the caller frees it; each text ends in NUL, but is not clean */
};

/* Whether a descriptor will do for a ledger. */
int records_check(int fd, struct error *err);

/* For one that has passed the check. -1 has no records. */
struct records records_read(int fd);
