/* The client's side of the ledger: which shape classes it holds, and which of them are frozen. */
#pragma once

#include "client/lib/lease/lease.h"

struct holdings {
    struct ledger *ledger; /* NULL until the first enrolment; its address then never changes */
    int fd;
    bool frozen;
    bool kept[LEDGER_MAX_RECORDS];     /* the record was in use at the freeze */
    bool reported[LEDGER_MAX_RECORDS]; /* the daemon has been told of its fault */
};

/* Gives the ledger memory of its own, which a daemon can read. It keeps its contents. */
int holdings_share(struct holdings *holdings, struct error *err);
void holdings_clear(struct holdings *holdings);

/* The record of the message's class, made if need be. NULL if the ledger is full. */
struct ledger_record *holdings_record(struct holdings *holdings, const Ovd__Lease *message,
                                      const char *op);

/* Counts a lease into its record, with 1, or out of it, with -1. */
void holdings_count(const struct lease *lease, int change);

static inline bool holdings_in_use(const struct ledger_record *record)
{
    return record->leased_shapes || record->isolated_shapes;
}

static inline size_t holdings_size(const struct holdings *holdings)
{
    return holdings->ledger ? holdings->ledger->count : 0;
}

void holdings_freeze(struct holdings *holdings);

/*
 * Whether the answer may be taken. If a freeze forbids it, but another override was serving the
 * same shapes, *instead is that one's name.
 */
bool holdings_allow(const struct holdings *holdings, const Ovd__Lease *message,
                    const char **instead);
