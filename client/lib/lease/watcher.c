#include "client/lib/lease/watcher.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "base/clock.h"

#define ROUND_MS 50

/* A round counts for no more than this, so the time for which a job is suspended is no hang. */
#define LONGEST_ROUND_MS 200

#define LONGEST_IDLE_MS 1000
#define EXIT_WAIT_MS 250

/* The driver is torn down at exit, so from then on no poller may be inside it. */
static atomic_bool exiting;
static atomic_int pollers_in_driver;

/* It takes no lock, as exit may be called from a signal's handler. */
static void wait_while(bool (*condition)(void), uint64_t deadline_ns)
{
    uint64_t until_ns = clock_after_ms(EXIT_WAIT_MS);

    while (condition() && clock_now_ns() < MIN(until_ns, deadline_ns))
        nanosleep(&(struct timespec){.tv_nsec = NS_PER_MS}, NULL);
}

void watcher_await_withdrawals(uint64_t deadline_ns)
{
    wait_while(stalls_any_suspected, deadline_ns);
}

static bool is_any_poller_in_driver(void)
{
    return pollers_in_driver > 0;
}

static void leave_driver_for_good(void)
{
    watcher_await_withdrawals(CLOCK_NEVER);
    exiting = true;
    wait_while(is_any_poller_in_driver, CLOCK_NEVER);
}

/* CUDA is in use by now, so this handler runs before its own. */
static void install_exit_handler(void)
{
    atexit(leave_driver_for_good);
}

/* True if the calling thread is to end, unjoined. Needs the lock. See watcher_ensure. */
static bool end_if_idle(struct watcher *watcher, struct watcher_thread *thread)
{
    if (watcher->idle_ms < LONGEST_IDLE_MS)
        return false;
    thread->tried = false;
    if (host_progress_is_busy(&watcher->host) || stream_progress_is_busy(&watcher->streams)) {
        thread->tried = true;
        return false;
    }
    thread->running = false;
    pthread_detach(pthread_self());
    return true;
}

/* False if the calling thread is to end. It must then leave the watcher alone. */
static bool await_round(struct watcher *watcher, struct watcher_thread *thread)
{
    uint64_t until_ns = clock_after_ms(ROUND_MS);
    struct timespec until = {(time_t)(until_ns / (1000 * NS_PER_MS)),
                             (long)(until_ns % (1000 * NS_PER_MS))};

    pthread_mutex_lock(&watcher->lock);
    if (!watcher->stopping)
        pthread_cond_clockwait(&watcher->stopping_changed, &watcher->lock, CLOCK_MONOTONIC, &until);
    bool ends = watcher->stopping || end_if_idle(watcher, thread);
    pthread_mutex_unlock(&watcher->lock);
    return !ends;
}

static void *judge(void *context)
{
    struct watcher *watcher = context;
    uint64_t last_ms = clock_now_ns() / NS_PER_MS;

    pthread_setname_np(pthread_self(), "ovd-watcher");
    while (await_round(watcher, &watcher->judge) && !exiting) {
        uint64_t now_ms = clock_now_ns() / NS_PER_MS;
        uint64_t elapsed_ms = MIN(now_ms - last_ms, LONGEST_ROUND_MS);
        bool is_active = host_progress_judge(&watcher->host, elapsed_ms, &watcher->stalls);

        is_active |= stream_progress_judge(&watcher->streams, elapsed_ms, &watcher->stalls);
        watcher->idle_ms = is_active ? 0 : watcher->idle_ms + elapsed_ms;
        last_ms = now_ms;
        stalls_publish(&watcher->stalls, watcher->holdings, watcher->log, watcher->client_lock);
    }
    return NULL;
}

static void *poll_streams(void *context)
{
    struct watcher *watcher = context;

    pthread_setname_np(pthread_self(), "ovd-poller");
    while (await_round(watcher, &watcher->poller)) {
        pollers_in_driver++;
        if (!exiting)
            stream_progress_poll(&watcher->streams);
        pollers_in_driver--;
    }
    return NULL;
}

static void start_thread(struct watcher *watcher, struct watcher_thread *thread,
                         void *(*run)(void *context))
{
    sigset_t all, before;

    if (thread->tried)
        return;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    thread->running = !pthread_create(&thread->id, NULL, run, watcher);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    thread->tried = true;
}

void watcher_start(struct watcher *watcher, bool on_gpu)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    if (on_gpu)
        pthread_once(&once, install_exit_handler);
    pthread_mutex_lock(&watcher->lock);
    watcher->idle_ms = 0;
    start_thread(watcher, &watcher->judge, judge);
    if (on_gpu)
        start_thread(watcher, &watcher->poller, poll_streams);
    pthread_mutex_unlock(&watcher->lock);
}

static void forget_threads(struct watcher *watcher)
{
    watcher->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    watcher->stopping_changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    watcher->judge = watcher->poller = (struct watcher_thread){0};
}

void watcher_init(struct watcher *watcher, const struct holdings *holdings,
                  const struct fault_log *log, pthread_mutex_t *client_lock)
{
    watcher->holdings = holdings;
    watcher->log = log;
    watcher->client_lock = client_lock;
    forget_threads(watcher);
}

void watcher_stop(struct watcher *watcher)
{
    if (watcher->poller.running)
        watcher_await_withdrawals(CLOCK_NEVER);
    pthread_mutex_lock(&watcher->lock);
    watcher->stopping = true;
    pthread_cond_broadcast(&watcher->stopping_changed);
    pthread_mutex_unlock(&watcher->lock);
    if (watcher->judge.running)
        pthread_join(watcher->judge.id, NULL);
    if (watcher->poller.running)
        pthread_join(watcher->poller.id, NULL);
    stream_progress_clear(&watcher->streams, !exiting);
    pthread_mutex_lock(watcher->client_lock);
    stalls_forget(&watcher->stalls);
    pthread_mutex_unlock(watcher->client_lock);
}

void watcher_inherit(struct watcher *watcher)
{
    pollers_in_driver = 0;
    forget_threads(watcher);
    memset(&watcher->host, 0, sizeof watcher->host);
    stream_progress_clear(&watcher->streams, false);
    stalls_forget(&watcher->stalls);
}
