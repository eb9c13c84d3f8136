#include "daemon/offline/offline_trial.h"

#include "base/array.h"
#include "base/clock.h"
#include "base/text.h"
#include "daemon/children/child.h"
#include "daemon/children/executor/backup_size.h"

/* In effect no timeout: the process is stopped after each trial, and ovctl has its own deadline. */
#define NO_TIMEOUT_MS (24 * 3600 * 1000)

struct audit {
    struct job job;
    struct offline_trial *offline;
    const struct call *call;
    const uint64_t *offsets;
    struct shared_fd code, memory;
};

void offline_trial_init(struct offline_trial *offline, enum backend backend,
                        const struct device *device, uint64_t seed)
{
    offline->seed = seed;
    executor_init(&offline->executor,
                  &(struct executor_settings){.loop = uv_default_loop(),
                                              .backend = backend,
                                              .for_trials = true,
                                              .idle_exit_ms = NO_TIMEOUT_MS,
                                              .reference_timeout_ms = NO_TIMEOUT_MS},
                  device);
    /* An audit may start this timer, and uv_run must not wait for it. */
    uv_unref((uv_handle_t *)&offline->executor.backup_memory.unused);
}

void offline_trial_close(struct offline_trial *offline)
{
    uv_close((uv_handle_t *)&offline->executor.spin, NULL);
    uv_close((uv_handle_t *)&offline->executor.backup_memory.unused, NULL);
    uv_run(uv_default_loop(), UV_RUN_DEFAULT);
}

static void finish(struct offline_trial *offline, const struct failure *failure)
{
    if (failure)
        build_result_fail(offline->result, failure);
    /* End the idle processes now, so that uv_run returns and the next kernel gets a new process. */
    offline_build_stop_planner(offline->build);
    if (offline->executor.state == EXECUTOR_IDLE)
        child_set_deadline(offline->executor.child, 0);
}

static void on_trial_finished(struct trial *trial, const struct failure *failure)
{
    finish(CONTAINER_OF(trial, struct offline_trial, trial), failure);
}

void offline_trial_run(struct offline_trial *offline, struct offline_build *build,
                       const struct call *call, enum offline_trial_extent extent,
                       struct build_result *result)
{
    struct shared_fd code = shared_fd_new(SHARED_FD_CODE, result->code_fd, 0);

    offline->build = build;
    offline->result = result;
    offline->trial =
        (struct trial){.params = {.executor = &offline->executor,
                                  .planner = &build->planner,
                                  .code = &code,
                                  .problem = &call->problem,
                                  .plan = &result->plan,
                                  .memory_bytes = build->settings->trial_memory_bytes,
                                  .launch_timeout_ms = build->settings->launch_timeout_ms,
                                  .seed = offline->seed,
                                  .timing_only = extent == OFFLINE_TRIAL_TIMING_ONLY},
                       .finished = on_trial_finished};
    trial_start(&offline->trial);
    uv_run(uv_default_loop(), UV_RUN_DEFAULT);
}

static void prepare_audit(struct job *job, struct assignment *assignment)
{
    struct audit *audit = CONTAINER_OF(job, struct audit, job);
    const struct policy_settings *settings = audit->offline->build->settings;
    struct task *task = &assignment->task;

    task->kind = TASK_AUDIT;
    task->deadline_ns = CLOCK_NEVER;
    task->shared_fd = audit->code.id;
    text_copy(task->op, sizeof task->op, audit->call->op->name);
    task->check_options.memory_bytes = settings->trial_memory_bytes;
    task->problem = audit->call->problem;
    task->plan = audit->offline->result->plan;
    for (int i = 0; i < OVD_MAX_OPERANDS; i++)
        task->places[i] = (struct place){audit->memory.id, audit->offsets[i]};
    assignment->shared_fds[assignment->shared_fd_count++] = &audit->memory;
    assignment->shared_fds[assignment->shared_fd_count++] = &audit->code;
    assignment->launch_timeout_ms = settings->launch_timeout_ms;
}

static void on_audit_finished(struct job *job, const struct job_result *result)
{
    struct failure failure;

    failure_set(&failure, result->failure.reason, "on the given data, %s", result->error.message);
    failure.evidence = result->failure.evidence;
    finish(CONTAINER_OF(job, struct audit, job)->offline,
           result->end == JOB_DONE ? NULL : &failure);
}

void offline_trial_audit(struct offline_trial *offline, struct offline_build *build,
                         const struct call *call, const struct offline_data *data,
                         struct build_result *result)
{
    struct audit audit = {
        .job = {.prepare = prepare_audit,
                .finished = on_audit_finished,
                .backup_bytes = backup_bytes(call->op, &call->problem)},
        .offline = offline,
        .call = call,
        .offsets = data->offsets,
        .code = shared_fd_new(SHARED_FD_CODE, result->code_fd, 0),
        .memory = shared_fd_new(SHARED_FD_HOST_MEMORY, data->fd, data->size),
    };

    offline->build = build;
    offline->result = result;
    executor_submit(&offline->executor, &audit.job, false);
    uv_run(uv_default_loop(), UV_RUN_DEFAULT);
}
