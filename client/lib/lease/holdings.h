/*
 * Writes the ledger (proto/ledger.h), where the daemon reads which shape classes the client holds.
 * Also remembers which classes were in use at ovd_freeze.
 */
#pragma once

#include "client/lib/lease/lease.h"
#include "ovd.pb-c.h"

struct holdings {
    struct ledger *ledger; /* NULL until the first enrolment; its address then never changes */
    int fd;
    bool frozen;
    bool kept[LEDGER_MAX_RECORDS];     /* the record was in use at the freeze */
    bool reported[LEDGER_MAX_RECORDS]; /* the daemon has been told of its fault */
    /* For sampling.h, with no lock: the number of the next call to offer, and one past the last. */
    _Atomic uint64_t next_offer[LEDGER_MAX_RECORDS], offered[LEDGER_MAX_RECORDS];
};

/* Moves the ledger, if any, to a new memfd for a daemon to read. Its address does not change. */
int holdings_share(struct holdings *holdings, struct error *err);
void holdings_clear(struct holdings *holdings);

/* The record of the message's class, made if need be. NULL if the ledger is full. */
struct ledger_record *holdings_record(struct holdings *holdings, const Ovd__Lease *message,
                                      const char *op);

/* Adds `change`, 1 or -1, to the count of cached shapes in the lease's record. */
void holdings_count(const struct lease *lease, int change);

static inline bool holdings_in_use(const struct ledger_record *record)
{
    return record->leased_shapes || record->isolated_shapes;
}

/* Needs no lock. */
static inline size_t holdings_index(const struct holdings *holdings,
                                    const struct ledger_record *record)
{
    return (size_t)(record - holdings->ledger->records);
}

static inline size_t holdings_size(const struct holdings *holdings)
{
    return holdings->ledger ? holdings->ledger->count : 0;
}

void holdings_freeze(struct holdings *holdings);

/*
 * Whether the client may use this answer. After a freeze, only the kernels then in use are allowed.
 * If the answer is refused and another override served its shape class then, *instead is its name.
 */
bool holdings_allow(const struct holdings *holdings, const Ovd__Lease *message,
                    const char **instead);
