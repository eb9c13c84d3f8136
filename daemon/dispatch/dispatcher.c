#include "daemon/dispatch/dispatcher.h"

#include "base/alloc.h"
#include "daemon/dispatch/decide.h"
#include "daemon/dispatch/denials.h"
#include "daemon/dispatch/trial_queue.h"

/* Trials come in bursts, and a new process costs more than most of them. */
#define TRIAL_LINGER_MS 1000

static void on_policy_changed(void *context)
{
    struct dispatcher *dispatcher = context;

    /* This also voids every lease. */
    denials_follow_policy(dispatcher);
    dispatcher_wake(dispatcher);
}

void dispatcher_init(struct dispatcher *dispatcher, const char *scratch,
                     const struct executor_settings *settings)
{
    const struct machine *machine = &dispatcher->machine;
    struct executor_settings for_trials = *settings;

    for_trials.for_trials = true;
    for_trials.spin_ns = 0;
    for_trials.idle_exit_ms = TRIAL_LINGER_MS;
    TAILQ_INIT(&dispatcher->unused);
    TAILQ_INIT(&dispatcher->provings);
    uv_idle_init(dispatcher->loop, &dispatcher->wake);
    dispatcher->wake.data = dispatcher;
    denials_init(dispatcher);
    faults_init(&dispatcher->faults, &dispatcher->generation);
    live_policy_observe(dispatcher->policy, on_policy_changed, dispatcher);
    pool_init(&dispatcher->pool, dispatcher->loop, scratch);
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

const struct registry *dispatcher_registry(const struct dispatcher *dispatcher)
{
    return live_policy_state(dispatcher->policy)->registry;
}

struct origin dispatcher_origin(const struct dispatcher *dispatcher, const struct device *device,
                                uid_t user)
{
    return (struct origin){dispatcher->machine.backend,
                           device->arch,
                           device->name,
                           device->model,
                           device->number,
                           user};
}

struct planning *dispatcher_planning(struct dispatcher *dispatcher, const struct override *override)
{
    struct planning *planning;

    LIST_FOREACH (planning, &dispatcher->plannings, link) {
        if (planning->planner.override == override)
            return planning;
    }
    planning = alloc_zeroed(1, sizeof *planning);
    planning->code = variant_get(dispatcher, &(struct recipe){override, .planner = true});
    planner_init(&planning->planner, dispatcher->loop, override, dispatcher->idle_exit_ms);
    LIST_INSERT_HEAD(&dispatcher->plannings, planning, link);
    return planning;
}

static void on_wake(uv_idle_t *wake)
{
    struct dispatcher *dispatcher = wake->data;

    uv_idle_stop(wake);
    decide_pursue(dispatcher);
    proving_advance(dispatcher);
    dispatcher->woken(dispatcher);
}

void dispatcher_wake(struct dispatcher *dispatcher)
{
    uv_idle_start(&dispatcher->wake, on_wake);
}

void dispatcher_close_shared_fd(struct dispatcher *dispatcher, struct shared_fd *loan)
{
    if (loan->fd < 0)
        return;
    for (int i = 0; i < dispatcher->machine.device_count; i++) {
        executor_recall(&dispatcher->executors[i], loan);
        executor_recall(&dispatcher->trial_executors[i], loan);
    }
    shared_fd_close(loan, dispatcher->loop);
}
