#include "daemon/offline/offline_trial.h"

#include "base/array.h"
#include "daemon/children/child.h"

/* In effect no timeout: the process is stopped after each trial, and ovctl has its own deadline. */
#define NO_TIMEOUT_MS (24 * 3600 * 1000)

void offline_trial_init(struct offline_trial *offline, struct offline_build *build,
                        const struct device *device)
{
    offline->build = build;
    executor_init(&offline->executor,
                  &(struct executor_settings){.loop = build->pool.loop,
                                              .backend = build->override->backend,
                                              .for_trials = true,
                                              .idle_exit_ms = NO_TIMEOUT_MS,
                                              .reference_timeout_ms = NO_TIMEOUT_MS},
                  device);
}

void offline_trial_close(struct offline_trial *offline)
{
    uv_close((uv_handle_t *)&offline->executor.spin, NULL);
    uv_run(offline->build->pool.loop, UV_RUN_DEFAULT);
}

static void on_finished(struct trial *trial, const struct failure *failure)
{
    struct offline_trial *offline = CONTAINER_OF(trial, struct offline_trial, trial);

    if (failure)
        build_result_fail(offline->result, failure);
    /* Expire the idle process now, so that uv_run returns and the next shape gets a new process. */
    if (offline->executor.state == EXECUTOR_IDLE)
        child_set_deadline(offline->executor.child, 0);
}

/* Asked only after the trial, so that an author sees its result without writing a policy. */
static bool is_not_allowed(const struct offline_build *build, struct trial_record *record,
                           struct failure *failure)
{
    Ovd__Proof proof = trial_proof(record);

    return trial_refuses_nondeterministic(build->override, build->settings, failure) ||
           trial_refuses_slower(&proof, build->settings, failure);
}

void offline_trial_run(struct offline_trial *offline, const struct call *call,
                       struct build_result *result, struct trial_record *record)
{
    struct offline_build *build = offline->build;
    struct shared_fd code = shared_fd_new(SHARED_FD_CODE, result->code_fd, 0);
    struct failure failure;

    offline->result = result;
    offline->trial =
        (struct trial){.params = {.executor = &offline->executor,
                                  .planner = &build->planner,
                                  .code = &code,
                                  .problem = &call->problem,
                                  .plan = &result->plan,
                                  .memory_bytes = build->settings->trial_memory_bytes,
                                  .launch_timeout_ms = build->settings->launch_timeout_ms},
                       .finished = on_finished};
    trial_start(&offline->trial);
    uv_run(build->pool.loop, UV_RUN_DEFAULT);
    if (result->failed)
        return;
    *record = offline->trial.record;
    if (is_not_allowed(build, record, &failure))
        build_result_fail(result, &failure);
}
