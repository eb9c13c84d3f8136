/*
 * Writes the client's fault file, which keeps fault reports until a daemon reads them. Its layout
 * is in proto/fault_file.h.
 *
 * Before a thread runs a host kernel, it names an entry of the file as its pending robust futex. If
 * the thread dies there, Linux marks that entry. This costs one store to the thread's own memory,
 * and needs no signal handler.
 *
 * The mapping exists only for Linux to write to. libovd itself uses pwrite, because touching the
 * mapping of a file that someone has truncated raises SIGBUS.
 */
#pragma once

#include <linux/futex.h>
#include <pthread.h>
#include <stdbool.h>

#include "proto/fault_file.h"

/* Starts as zeros. */
struct fault_log {
    struct fault_file *_Atomic mapping; /* NULL until the first file; then it never moves */
    int fd;
    /* For each entry, the hash of the thread and class that it is for, or 0 if it is free. */
    _Atomic uint64_t hashes[FAULT_FILE_THREAD_ENTRIES];
};

/* Takes `fd` in place of any earlier file. */
void fault_log_open(struct fault_log *log, int fd);
void fault_log_clear(struct fault_log *log);

/* In a forked child: forgets the thread's id. It shares its parent's file until it enrols. */
void fault_log_inherit(void);

/*
 * Call these two around a host kernel, and pass the result of the first to the second. Only a
 * thread's first call in a class writes to the file. That takes `lock`, so it must not be held.
 */
struct robust_list_head *fault_log_enter(struct fault_log *log, pthread_mutex_t *lock,
                                         const struct ledger_record *record);

static inline void fault_log_leave(struct robust_list_head *robust)
{
    if (robust)
        robust->list_op_pending = NULL;
}

/* Writes a fault of the ledger's record with this index. False if it could not. */
bool fault_log_save(const struct fault_log *log, const struct ledger *ledger, size_t index,
                    uint32_t fault);

/* The fault that was last saved for that record, or 0 if a daemon has taken it. */
uint32_t fault_log_read(const struct fault_log *log, size_t index);
