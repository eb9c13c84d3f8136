/*
 * The client's side of its fault file, in which faults wait for a daemon: see proto/fault_file.h.
 *
 * The file can be truncated, so libovd writes it only with pwrite. It is mapped for Linux alone,
 * which marks the entry that a dying thread has named as its pending robust futex. Naming it takes
 * one store to the thread's own memory, and needs no signal handler.
 */
#pragma once

#include <linux/futex.h>

#include "client/lib/client.h"
#include "proto/fault_file.h"

/* It starts as zeros. */
struct fault_log {
    struct fault_file *_Atomic mapping; /* NULL without a file; its address then never changes */
    int fd;
    /* The thread and the class that each entry was written for, hashed, or 0. */
    _Atomic uint64_t keys[FAULT_FILE_THREAD_ENTRIES];
};

/* Takes `fd` in place of any earlier file. */
void fault_log_open(struct fault_log *log, int fd);
void fault_log_clear(struct fault_log *log);

/* For a forked child, which shares its parent's file until it enrols. */
void fault_log_inherit(void);

/*
 * Around a host kernel. The lock must not be held. Only a thread's first call in a class costs a
 * write. The first gives the thread's robust list, or NULL, for the second.
 */
struct robust_list_head *fault_log_enter(ovd_client *client, const struct ledger_record *record);

static inline void fault_log_leave(struct robust_list_head *robust)
{
    if (robust)
        robust->list_op_pending = NULL;
}

/* Writes the `fault` of the ledger's record with this index. False if it could not. */
bool fault_log_save(const struct fault_log *log, const struct ledger *ledger, size_t index);
