/* Shows the watcher which calls are inside leased host kernels, and so which never come out. */
#pragma once

#include "client/lib/lease/stalls.h"

/* Calls at once. One that finds no room is not watched. */
#define HOST_PROGRESS_CALLS 256

/* Starts as zeros. Needs no lock. */
struct host_progress {
    struct host_call {
        _Atomic uint64_t id;           /* 0 if the slot is free */
        uint64_t id_seen, stopped_ms;  /* the watcher's */
        atomic_bool was_used;          /* since the watcher's last round */
        char to_end_of_cache_line[39]; /* so that threads do not slow each other */
    } calls[HOST_PROGRESS_CALLS];
};

/*
 * Call these two around a kernel. `number` is different for each call of the ledger's record.
 * `stall` is what a call that stays too long counts as.
 */
struct host_call *host_progress_enter(struct host_progress *progress, size_t record,
                                      uint64_t number, enum stall stall);

static inline void host_progress_leave(struct host_call *call)
{
    if (call)
        atomic_store_explicit(&call->id, 0, memory_order_relaxed);
}

/* A round of the watcher, `elapsed_ms` after the last. False if no kernel has run since that. */
bool host_progress_judge(struct host_progress *progress, uint64_t elapsed_ms,
                         struct stalls *stalls);

/* Whether a call is inside a kernel. */
bool host_progress_is_busy(const struct host_progress *progress);
