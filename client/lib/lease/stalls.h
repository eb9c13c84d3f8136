/*
 * Which of the ledger's records the watcher holds to have hung, or suspects of it. They are kept in
 * the fault file, where a daemon finds them even if the job is killed.
 */
#pragma once

#include "client/lib/lease/fault_log.h"
#include "client/lib/lease/holdings.h"

/* However short the launch timeout. Less would accuse a job that only lacks CPU time. */
#define STALL_LEAST_MS 1000

enum stall {
    STALL_NONE,
    STALL_SUSPECTED, /* its stream has stopped, perhaps for other work */
    STALL_HUNG,      /* its kernel itself has outlasted the launch timeout */
};

/* Starts as zeros. Each array has an item for each record. */
struct stalls {
    _Atomic uint64_t limit_ms[LEDGER_MAX_RECORDS];
    /* It has been a suspect before, so each launch is timed by itself, to settle the next case. */
    atomic_bool timed[LEDGER_MAX_RECORDS];
    uint8_t written[LEDGER_MAX_RECORDS]; /* an enum stall; under the client's lock */

    /* What the watcher has found in its current round. Only it uses these. */
    uint8_t found[LEDGER_MAX_RECORDS];
    bool found_any, found_any_before;
    bool graphs_suspected; /* a stream may have stopped in a graph, of which libovd sees nothing */
};

/* For a new lease of the record. `suspect` is the daemon's word that it has hung a job before. */
void stalls_note_lease(struct stalls *stalls, size_t record, uint64_t launch_timeout_ms,
                       bool suspect);

/*
 * Tells that work which includes the record's kernel has not advanced for `stopped_ms`. Ignored
 * while that is under the record's limit. Needs no lock.
 */
void stalls_find(struct stalls *stalls, size_t record, uint64_t stopped_ms, enum stall stall);

/* Makes a suspect of every captured kernel, for this round. Needs no lock. */
void stalls_suspect_graphs(struct stalls *stalls);

/* Ends a round: writes what has been found, and withdraws what has not. Takes `lock` if need be. */
void stalls_publish(struct stalls *stalls, const struct holdings *holdings,
                    const struct fault_log *log, pthread_mutex_t *lock);

/*
 * Call this before a live job lets go of its fault file, or the daemon would take each suspicion in
 * it as final. The next round writes them to the new file.
 */
void stalls_withdraw_all(struct stalls *stalls, const struct holdings *holdings,
                         const struct fault_log *log);

/* Forgets what was written, and leaves the file as it is. */
void stalls_forget(struct stalls *stalls);

/* Whether any client of this process has a suspicion in its file. Needs no lock. */
bool stalls_any_suspected(void);
