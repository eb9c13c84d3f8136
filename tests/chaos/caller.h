/*
 * One client, which makes checked calls on a thread and a connection of its own. It prints
 * "failure WORDS" for each broken promise. For each call that is answered or declined, it prints
 * "call FUNCTION,SERVED_BY,REASON,DENIAL,M,N,DTYPE,IN_PLACE,BEGAN_NS,ENDED_NS".
 */
#pragma once

#include <pthread.h>
#include <stdatomic.h>

#include "tests/chaos/sample.h"

#define ANSWER_TALLIES(X) X(checked) X(overridden) X(leased) X(copied) X(in_place)
#define OTHER_TALLIES(X) X(calls) X(declined) X(no_daemon) X(timeouts) X(unsettled) X(device_errors)
#define TALLY_TABLE(X) ANSWER_TALLIES(X) OTHER_TALLIES(X) X(worst_overrun_us)

/* The settings and counters that all the callers share. */
struct client_pool {
    const struct sample_kind *kinds;
    size_t kind_count;
    uint64_t allowance_ms; /* how long past its deadline a call may return */
    atomic_bool stop;
#define X(name) _Atomic uint64_t name;
    TALLY_TABLE(X)
#undef X
};

struct caller {
    struct client_pool *pool;
    unsigned seed;
    ovd_client *client;
    ovd_buffer *buffer; /* NULL for one that calls ovd_dispatch on memory of its own */
    char *memory;
    void *stream;
    pthread_t thread;
    struct sample sample;
    _Alignas(16) char after[SAMPLE_BYTES];
};

/* The thread's function. Returns once `stop` is set. */
void *caller_work(void *context);
