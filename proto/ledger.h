/*
 * The memory that a client with leases shares with the daemon, so that a leased call needs no
 * message. Its layout is part of the wire protocol, in the machine's byte order.
 */
#pragma once

#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#define LEDGER_MAX_RECORDS 4096

/*
 * One shape class of one variant. The texts are those of a Lease, and end in a NUL. A record whose
 * override is "reference" counts a class's declined calls, and has the op's name for its variant.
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
    _Atomic uint32_t captured; /* 1 once a graph has taken its kernel */
    _Atomic uint32_t fault;    /* a CUresult that its kernel may have caused, or 0 */
    _Atomic uint32_t declined_shapes;
};

/*
 * The client writes it and the daemon reads it, trusting nothing. When the connection ends, the
 * daemon takes as reported each record with a `fault` and, if `token` is still that of the
 * connection, each one that is `running`: the client has then died inside that kernel. That is not
 * reported if the process is known to have ended for another reason than a fault.
 */
struct ledger {
    _Atomic uint64_t token; /* the client clears it before it hangs up */
    _Atomic uint64_t count; /* of the records that have ever been used */
    struct ledger_record records[LEDGER_MAX_RECORDS];
};

_Static_assert(sizeof(struct ledger_record) == 576 && offsetof(struct ledger, records) == 16,
               "the protocol fixes the layout");
