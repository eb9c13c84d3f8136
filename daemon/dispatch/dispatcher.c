#include "daemon/dispatch/dispatcher.h"

#include "base/alloc.h"
#include "daemon/dispatch/decide.h"
#include "daemon/dispatch/proving.h"

/* Trials come in bursts, and a new process costs more than most of them. */
#define TRIAL_LINGER_MS 1000

static void on_policy_changed(void *context)
{
    struct dispatcher *dispatcher = context;

    generation_bump(&dispatcher->generation);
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
    dispatcher->denylist.generation = &dispatcher->generation;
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

void dispatcher_end_loan(struct dispatcher *dispatcher, struct loan *loan)
{
    if (loan->fd < 0)
        return;
    for (int i = 0; i < dispatcher->machine.device_count; i++) {
        executor_recall(&dispatcher->executors[i], loan);
        executor_recall(&dispatcher->trial_executors[i], loan);
    }
    loan_close(loan, dispatcher->loop);
}

const char *dispatcher_why_foreign(const struct dispatcher *dispatcher, const Ovd__Denial *denial)
{
    const struct override *override =
        registry_find(dispatcher_registry(dispatcher), denial->override);
    const char *why = denylist_why_foreign(denial, &dispatcher->machine);

    if (why || !override)
        return why ? why : "an override that is not installed";
    if (*denial->override_hash && strcmp(denial->override_hash, override->hash) != 0)
        return "another version of the override";
    return NULL;
}

struct verdict dispatcher_blame(struct dispatcher *dispatcher, const struct suspect *suspect,
                                enum denylist_scope scope, const struct failure *failure)
{
    static const char *const REASONS[] = {REASONS_OF_DENIALS};

    dispatcher->counters.denials++;
    for (size_t i = 0; i < COUNTERS_REASON_COUNT; i++)
        dispatcher->counters.denials_by_reason[i] += strcmp(REASONS[i], failure->reason) == 0;
    archive_keep(&dispatcher->archive, suspect->override);
    dispatcher_wake(dispatcher);
    return denylist_blame(&dispatcher->denylist, suspect, scope, failure, time(NULL));
}
