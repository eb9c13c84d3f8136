#include "daemon/offline/offline_trial.h"

#include "base/array.h"
#include "daemon/children/child.h"

/* The executor is dismissed after each trial, and ovctl has a deadline of its own. */
#define PATIENCE_MS (24 * 3600 * 1000)

void tryout_init(struct tryout *tryout, struct workshop *workshop, const struct device *device)
{
    tryout->workshop = workshop;
    executor_init(&tryout->executor,
                  &(struct executor_settings){.loop = workshop->pool.loop,
                                              .backend = workshop->override->backend,
                                              .for_trials = true,
                                              .idle_exit_ms = PATIENCE_MS,
                                              .reference_timeout_ms = PATIENCE_MS},
                  device);
}

void tryout_close(struct tryout *tryout)
{
    uv_close((uv_handle_t *)&tryout->executor.spin, NULL);
    uv_run(tryout->workshop->pool.loop, UV_RUN_DEFAULT);
}

static void on_finished(struct trial *trial, const struct failure *failure)
{
    struct tryout *tryout = CONTAINER_OF(trial, struct tryout, trial);

    if (failure)
        workshop_reject(tryout->product, failure);
    /* Its idle deadline comes now, so the loop ends, and the next shape gets a fresh process. */
    if (tryout->executor.state == EXECUTOR_IDLE)
        child_watch(tryout->executor.child, 0);
}

/* After the trial, so that an author learns all else without writing a policy. */
static bool is_not_allowed(const struct workshop *workshop, struct trial_record *record,
                           struct failure *failure)
{
    Ovd__Proof proof = trial_proof(record);

    return trial_too_unsteady(workshop->override, workshop->settings, failure) ||
           trial_too_slow(&proof, workshop->settings, failure);
}

void tryout_hold(struct tryout *tryout, const struct call *call, struct product *product,
                 struct trial_record *record)
{
    struct workshop *workshop = tryout->workshop;
    struct shared_fd code = shared_fd_new(SHARED_FD_CODE, product->code_fd, 0);
    struct failure failure;

    tryout->product = product;
    tryout->trial =
        (struct trial){.order = {.executor = &tryout->executor,
                                 .planner = &workshop->planner,
                                 .code = &code,
                                 .problem = &call->problem,
                                 .plan = &product->plan,
                                 .memory_bytes = workshop->settings->trial_memory_bytes,
                                 .launch_timeout_ms = workshop->settings->launch_timeout_ms},
                       .finished = on_finished};
    trial_start(&tryout->trial);
    uv_run(workshop->pool.loop, UV_RUN_DEFAULT);
    if (product->failed)
        return;
    *record = tryout->trial.record;
    if (is_not_allowed(workshop, record, &failure))
        workshop_reject(product, &failure);
}
