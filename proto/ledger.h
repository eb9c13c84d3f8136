/*
 * The ledger: memory that a client shares with the daemon to report its leases, calls and faults,
 * so that a leased call needs no message. Its layout is part of the wire protocol, in the machine's
 * byte order.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define LEDGER_MAX_RECORDS 4096

/* What a `fault` may be, besides 0 and a CUresult. */
#define FAULT_HUNG 0x80000001U     /* its kernel has outlasted the launch timeout */
#define FAULT_STALLED 0x80000002U  /* a stream has stopped, with its kernel outstanding */
#define FAULT_RESUMED 0x80000003U  /* that stream has moved on */
#define FAULT_MISMATCH 0x80000004U /* the client's audit has found wrong results */

/* Whether it stands whatever the client does next. */
static inline bool fault_is_final(uint32_t fault)
{
    return fault && fault != FAULT_STALLED && fault != FAULT_RESUMED;
}

/*
 * The record of one shape class of one variant. The texts are copied from a Lease, and end in a
 * NUL. A record whose `override` is "reference" counts a class's declined calls instead, and has
 * the op's name in `variant`.
 */
struct ledger_record {
    char class_id[24];
    char override[64];
    char variant[72];
    char shape_class[384];
    _Atomic uint64_t calls;         /* leased, or declined */
    _Atomic uint32_t leased_shapes; /* exact shapes in the client's cache, by route */
    _Atomic uint32_t isolated_shapes;
    _Atomic uint32_t running;  /* threads that are inside its host kernel */
    _Atomic uint32_t captured; /* 1 once a CUDA graph has captured its kernel */
    _Atomic uint32_t fault;    /* a CUresult that its kernel may have caused, a FAULT_, or 0 */
    _Atomic uint32_t declined_shapes;
};

/*
 * The client writes the ledger. The daemon reads it, and trusts none of it.
 *
 * When the connection ends, the daemon makes a fault report of each record with a `fault`. If
 * `token` is still the connection's, the client died without hanging up, so each record that is
 * `running` is reported too, unless the process is known to have ended for some other reason.
 */
struct ledger {
    _Atomic uint64_t token; /* the client clears it before it hangs up */
    _Atomic uint64_t count; /* how many records have ever been used */
    struct ledger_record records[LEDGER_MAX_RECORDS];
};

_Static_assert(sizeof(struct ledger_record) == 576 && offsetof(struct ledger, records) == 16,
               "the protocol fixes the layout");
