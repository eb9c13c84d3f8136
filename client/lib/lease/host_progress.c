#include "client/lib/lease/host_progress.h"

/* A bit of a call's id. */
#define ONLY_SUSPECT (UINT64_C(1) << 63)

struct host_call *host_progress_enter(struct host_progress *progress, size_t record,
                                      uint64_t number, enum stall stall)
{
    uint64_t id = ((number + 1) * LEDGER_MAX_RECORDS + record) |
                  (stall == STALL_SUSPECTED ? ONLY_SUSPECT : 0);
    /* Each thread starts at a slot of its own, which is nearly always free. */
    size_t first = (uint64_t)pthread_self() * UINT64_C(0x9e3779b97f4a7c15) >> 48;

    for (size_t i = 0; i < HOST_PROGRESS_CALLS; i++) {
        struct host_call *call = &progress->calls[(first + i) % HOST_PROGRESS_CALLS];
        uint64_t none = 0;

        if (atomic_compare_exchange_strong(&call->id, &none, id)) {
            atomic_store_explicit(&call->was_used, true, memory_order_relaxed);
            return call;
        }
    }
    return NULL;
}

bool host_progress_judge(struct host_progress *progress, uint64_t elapsed_ms, struct stalls *stalls)
{
    bool is_active = false;

    for (size_t i = 0; i < HOST_PROGRESS_CALLS; i++) {
        struct host_call *call = &progress->calls[i];
        uint64_t id = call->id;

        call->stopped_ms = id && id == call->id_seen ? call->stopped_ms + elapsed_ms : 0;
        call->id_seen = id;
        if (call->stopped_ms)
            stalls_find(stalls, id % LEDGER_MAX_RECORDS, call->stopped_ms,
                        id & ONLY_SUSPECT ? STALL_SUSPECTED : STALL_HUNG);
        if (id || (call->was_used && atomic_exchange(&call->was_used, false)))
            is_active = true;
    }
    return is_active;
}

bool host_progress_is_busy(const struct host_progress *progress)
{
    for (size_t i = 0; i < HOST_PROGRESS_CALLS; i++) {
        if (progress->calls[i].id)
            return true;
    }
    return false;
}
