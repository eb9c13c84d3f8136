/*
 * The layout of a fault file. Each client with leases has one in the state folder, and records its
 * faults there so that they are not lost while no daemon is running. The file is sparse.
 *
 * The layout is part of the wire protocol, in the machine's byte order.
 */
#pragma once

#include "proto/ledger.h"

#define FAULT_FILE_THREAD_ENTRIES 1024
#define FAULT_FILE_ENTRIES (FAULT_FILE_THREAD_ENTRIES + LEDGER_MAX_RECORDS)

/*
 * The daemon makes a fault report of an entry if it has a `fault`, or if `thread` has the bit
 * FUTEX_OWNER_DIED. FAULT_RESUMED withdraws the report of an earlier FAULT_STALLED.
 */
struct fault_entry {
    uint32_t thread; /* a robust futex, which Linux marks if the thread dies in a leased kernel */
    uint32_t fault;  /* this and the two texts are as in struct ledger_record */
    char class_id[24];
    char shape_class[384];
};

struct fault_file {
    char command[256]; /* the client's command line, which the daemon writes */
    struct fault_entry entries[FAULT_FILE_ENTRIES];
};

_Static_assert(sizeof(struct fault_entry) == 416 && offsetof(struct fault_file, entries) == 256,
               "the protocol fixes the layout");
