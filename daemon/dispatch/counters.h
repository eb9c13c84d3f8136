/* What the daemon counts from its start. The table drives `status` and the metrics. */
#pragma once

#include <stdint.h>

#include "proto/reason.h"

#define COUNTER_TABLE(X)                                                                          \
    X(requests, "Requests to run an op in the daemon.")                                           \
    X(overridden, "Requests that an override served.")                                            \
    X(fallbacks, "Requests that the reference served because an override was pending or denied.") \
    X(errors, "Requests to run an op that were refused or failed.")                               \
    X(leases, "Leases granted.")                                                                  \
    X(compiles, "Compiles of kernels started.")                                                   \
    X(cache_hits, "Kernels read from the cache.")                                                 \
    X(denials, "Denials that the daemon has made by itself.")                                     \
    X(trials, "Trials started.")                                                                  \
    X(audits, "Audits completed.")                                                                \
    X(audit_mismatches, "Audits that found a fault.")                                             \
    X(audits_skipped, "Audits that could not be held.")                                           \
    X(cache_evictions, "Entries removed to keep the cache within its limit.")

#define COUNTERS_REASON_COUNT (sizeof((const char *[]){REASONS_OF_DENIALS}) / sizeof(char *))

struct counters {
#define X(name, help) uint64_t name;
    COUNTER_TABLE(X)
#undef X
    uint64_t denials_by_reason[COUNTERS_REASON_COUNT]; /* in the order of REASONS_OF_DENIALS */
};
