/*
 * A file in the daemon's state folder in which a client's faults wait for a daemon to read them.
 * The layout is part of the wire protocol, in the machine's byte order. The file is sparse.
 */
#pragma once

#include "proto/ledger.h"

#define FAULT_FILE_THREAD_ENTRIES 1024
#define FAULT_FILE_ENTRIES (FAULT_FILE_THREAD_ENTRIES + LEDGER_MAX_RECORDS)

/* It is reported if `fault` is not 0, or if `thread` has the bit FUTEX_OWNER_DIED. */
struct fault_entry {
    uint32_t thread; /* a robust futex, which Linux marks if that thread dies in the kernel */
    uint32_t fault;  /* as in a ledger's record, like the texts */
    char class_id[24];
    char shape_class[384];
};

struct fault_file {
    char command[256]; /* the client's, as the daemon found it */
    struct fault_entry entries[FAULT_FILE_ENTRIES];
};

_Static_assert(sizeof(struct fault_entry) == 416 && offsetof(struct fault_file, entries) == 256,
               "the protocol fixes the layout");
