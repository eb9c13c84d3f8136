#include "client/lib/lease/stalls.h"

#include <string.h>
#include <sys/param.h>

static atomic_int suspected_in_process;

void stalls_note_lease(struct stalls *stalls, size_t record, uint64_t launch_timeout_ms,
                       bool suspect)
{
    stalls->limit_ms[record] = MAX(launch_timeout_ms, STALL_LEAST_MS);
    if (suspect)
        stalls->timed[record] = true;
}

void stalls_find(struct stalls *stalls, size_t record, uint64_t stopped_ms, enum stall stall)
{
    if (stopped_ms < stalls->limit_ms[record])
        return;
    if (stall > stalls->found[record])
        stalls->found[record] = (uint8_t)stall;
    stalls->found_any = true;
}

void stalls_suspect_graphs(struct stalls *stalls)
{
    stalls->graphs_suspected = stalls->found_any = true;
}

static void set_written(struct stalls *stalls, size_t record, enum stall stall)
{
    suspected_in_process +=
        (stall == STALL_SUSPECTED) - (stalls->written[record] == STALL_SUSPECTED);
    stalls->written[record] = (uint8_t)stall;
}

/*
 * Without a file to write to, the ledger has to do. The daemon reads that only when the connection
 * ends. In either place, a fault or a hang that no daemon has taken yet stays.
 */
static void write_fault(const struct holdings *holdings, const struct fault_log *log, size_t index,
                        uint32_t fault)
{
    struct ledger_record *record = &holdings->ledger->records[index];
    uint32_t replaceable = FAULT_STALLED;

    atomic_compare_exchange_strong(&record->fault, &replaceable, 0);
    if (fault_is_final(fault_log_read(log, index)) ||
        fault_log_save(log, holdings->ledger, index, fault) || fault == FAULT_RESUMED)
        return;
    replaceable = 0;
    atomic_compare_exchange_strong(&record->fault, &replaceable, fault);
}

static void change(struct stalls *stalls, const struct holdings *holdings,
                   const struct fault_log *log, size_t record, enum stall stall)
{
    if (stall == stalls->written[record])
        return;
    if (stall != STALL_NONE) {
        write_fault(holdings, log, record, stall == STALL_HUNG ? FAULT_HUNG : FAULT_STALLED);
        stalls->timed[record] = true;
    } else if (stalls->written[record] == STALL_SUSPECTED) {
        write_fault(holdings, log, record, FAULT_RESUMED);
    }
    set_written(stalls, record, stall);
}

void stalls_publish(struct stalls *stalls, const struct holdings *holdings,
                    const struct fault_log *log, pthread_mutex_t *lock)
{
    if (!stalls->found_any && !stalls->found_any_before)
        return;
    pthread_mutex_lock(lock);
    for (size_t i = 0; i < holdings_size(holdings); i++) {
        bool in_graph = stalls->graphs_suspected && holdings->ledger->records[i].captured;

        change(stalls, holdings, log, i,
               in_graph && !stalls->found[i] ? STALL_SUSPECTED : (enum stall)stalls->found[i]);
    }
    pthread_mutex_unlock(lock);
    memset(stalls->found, 0, sizeof stalls->found);
    stalls->found_any_before = stalls->found_any;
    stalls->found_any = stalls->graphs_suspected = false;
}

void stalls_withdraw_all(struct stalls *stalls, const struct holdings *holdings,
                         const struct fault_log *log)
{
    for (size_t i = 0; i < holdings_size(holdings); i++) {
        if (stalls->written[i] == STALL_SUSPECTED)
            change(stalls, holdings, log, i, STALL_NONE);
    }
}

void stalls_forget(struct stalls *stalls)
{
    for (size_t i = 0; i < LEDGER_MAX_RECORDS; i++) {
        if (stalls->written[i])
            set_written(stalls, i, STALL_NONE);
    }
    memset(stalls->found, 0, sizeof stalls->found);
    stalls->found_any = stalls->found_any_before = stalls->graphs_suspected = false;
}

bool stalls_any_suspected(void)
{
    return suspected_in_process > 0;
}
