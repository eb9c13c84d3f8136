/*
 * Notices leased kernels that hang. The job's own threads may all be blocked then, so a client has
 * a thread for this while it launches them. A second thread polls the CUDA driver, since that too
 * can block. Neither takes a signal, or holds the client's lock unless something has stopped. Both
 * end when idle, or they would keep alive a process whose own threads have all ended.
 */
#pragma once

#include "client/lib/lease/host_progress.h"
#include "client/lib/lease/stream_progress.h"

struct watcher_thread {
    atomic_bool tried; /* to start it. If that failed, the job runs unwatched */
    atomic_bool running;
    pthread_t id;
};

struct watcher {
    struct host_progress host;
    struct stream_progress streams;
    struct stalls stalls;
    _Atomic uint64_t idle_ms; /* for which no leased kernel has been outstanding */

    /* Where it reports: the client's, with its lock. */
    const struct holdings *holdings;
    const struct fault_log *log;
    pthread_mutex_t *client_lock;

    pthread_mutex_t lock; /* over the rest */
    pthread_cond_t stopping_changed;
    bool stopping;
    struct watcher_thread judge, poller;
};

/* None of these needs the client's lock, and watcher_stop must not have it. */

/* `watcher` must be zeros. */
void watcher_init(struct watcher *watcher, const struct holdings *holdings,
                  const struct fault_log *log, pthread_mutex_t *client_lock);

/* Starts the threads that a launch on the host, or on a GPU, needs. */
void watcher_start(struct watcher *watcher, bool on_gpu);

/*
 * Call this after host_progress_enter or stream_progress_enter. A thread that is about to end
 * clears `tried` and then looks for launches, so either it sees this one, or this sees it go.
 */
static inline void watcher_ensure(struct watcher *watcher, bool on_gpu)
{
    if (!watcher->judge.tried || (on_gpu && !watcher->poller.tried))
        watcher_start(watcher, on_gpu);
}

/*
 * For a process that is about to end, which would make every suspicion final. If there is one,
 * waits briefly for the watcher to withdraw it, as its stream may have just moved on.
 */
void watcher_await_withdrawals(uint64_t deadline_ns);

/* Ends the threads, and frees what they watched. */
void watcher_stop(struct watcher *watcher);

/* In a forked child, which has neither thread. Its next leased launch starts them. */
void watcher_inherit(struct watcher *watcher);
