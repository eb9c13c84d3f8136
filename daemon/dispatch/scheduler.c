#include "daemon/dispatch/scheduler.h"

#include "daemon/dispatch/decide.h"
#include "daemon/dispatch/denials.h"
#include "daemon/dispatch/eviction.h"
#include "daemon/dispatch/guard_turns.h"
#include "daemon/dispatch/trial_queue.h"

/* A trial process stays this long after a trial: they come in bursts, and starting one is slow. */
#define TRIAL_LINGER_MS 1000

static void on_wake(uv_idle_t *wake)
{
    struct dispatcher *dispatcher = wake->data;
    bool busy[MACHINE_MAX_DEVICES] = {0};

    uv_idle_stop(wake);
    decide_advance(dispatcher);
    guard_turns_reserve(dispatcher, busy);
    trial_queue_advance(dispatcher, busy, decide_wants_trial);
    eviction_advance(dispatcher);
    denials_watch_clock(dispatcher);
    dispatcher->woken(dispatcher);
}

static void on_policy_changed(void *context)
{
    struct dispatcher *dispatcher = context;

    /* Following the policy also bumps the generation, which voids every lease. */
    denials_follow_policy(dispatcher);
    dispatcher_wake(dispatcher);
}

void scheduler_start(struct dispatcher *dispatcher, const char *scratch,
                     const struct executor_settings *settings)
{
    const struct machine *machine = &dispatcher->machine;
    struct executor_settings for_trials = *settings;

    for_trials.for_trials = true;
    for_trials.spin_ns = 0;
    for_trials.idle_exit_ms = TRIAL_LINGER_MS;
    lru_table_init(&dispatcher->known_calls);
    audit_schedule_init(&dispatcher->audits);
    TAILQ_INIT(&dispatcher->trial_queue);
    TAILQ_INIT(&dispatcher->guard_backoffs);
    guard_turns_init(dispatcher);
    uv_idle_init(dispatcher->loop, &dispatcher->wake);
    dispatcher->wake.data = dispatcher;
    dispatcher->on_wake = on_wake;
    dispatcher->evict_known_call = known_call_evict_unused;
    denials_init(dispatcher);
    faults_init(&dispatcher->faults, &dispatcher->generation);
    live_policy_observe(dispatcher->policy, on_policy_changed, dispatcher);
    compiler_pool_init(&dispatcher->pool, dispatcher->loop, scratch);
    for (int i = 0; i < machine->device_count; i++) {
        executor_init(&dispatcher->executors[i], settings, &machine->devices[i]);
        executor_init(&dispatcher->trial_executors[i], &for_trials, &machine->devices[i]);
        if (machine->backend == BACKEND_CUDA) {
            dispatcher->executors[i].peer = &dispatcher->trial_executors[i];
            dispatcher->trial_executors[i].peer = &dispatcher->executors[i];
        }
    }
    dispatcher->idle_exit_ms = settings->idle_exit_ms;
}
