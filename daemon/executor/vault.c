#include "daemon/executor/vault.h"

#include "base/array.h"
#include "daemon/executor/executor.h"

static void release(struct vault *vault)
{
    if (!vault->memory.size)
        return;
    executor_recall(vault->executor, &vault->memory);
    loan_close(&vault->memory, vault->executor->settings.loop);
    vault->memory.size = 0;
}

static void on_unused(uv_timer_t *timer)
{
    struct vault *vault = CONTAINER_OF(timer, struct vault, unused);
    const struct executor *executor = vault->executor;
    const struct job *job = executor->job ? executor->job : TAILQ_FIRST(&executor->queue);

    if (job && job->backup_bytes)
        return;
    uv_timer_stop(timer);
    release(vault);
}

static void keep(struct vault *vault)
{
    uv_timer_start(&vault->unused, on_unused, VAULT_KEEP_MS, VAULT_KEEP_MS);
}

static void prepare(struct job *job, struct assignment *assignment)
{
    assignment->task.kind = TASK_ALLOCATE;
    assignment->task.size = CONTAINER_OF(job, struct vault, allocation)->wanted_bytes;
}

static void finished(struct job *job, const struct job_result *result)
{
    struct vault *vault = CONTAINER_OF(job, struct vault, allocation);
    bool on_gpu = vault->executor->settings.backend == BACKEND_CUDA;

    vault->refused = result->end != JOB_DONE || result->fd < 0;
    if (vault->refused)
        return;
    vault->memory =
        loan_new(on_gpu ? LOAN_DEVICE_MEMORY : LOAN_HOST_MEMORY, result->fd, result->size);
    keep(vault);
}

void vault_init(struct vault *vault, struct executor *executor)
{
    *vault = (struct vault){executor, .allocation = {.prepare = prepare, .finished = finished}};
    uv_timer_init(executor->settings.loop, &vault->unused);
}

struct job *vault_make_room(struct vault *vault, const struct job *job)
{
    bool refused = vault->refused;

    vault->refused = false;
    if (job->backup_bytes <= vault->memory.size || refused)
        return NULL;
    release(vault);
    vault->wanted_bytes = job->backup_bytes;
    return &vault->allocation;
}

void vault_lend(struct vault *vault, const struct job *job, struct assignment *assignment)
{
    if (!job->backup_bytes)
        return;
    vault->executor->desk->outputs = DESK_UNTOUCHED;
    if (job->backup_bytes > vault->memory.size)
        return;
    assignment->task.backup = vault->memory.id;
    assignment->task.restore = job->touched;
    assignment->loans[assignment->loan_count++] = &vault->memory;
    keep(vault);
}

void vault_assess(const struct vault *vault, struct job *job, struct job_result *result)
{
    if (!job || !job->backup_bytes)
        return;
    job->touched |= vault->executor->desk->outputs != DESK_UNTOUCHED;
    if (job->touched && job->backup_bytes > vault->memory.size) {
        result->end = JOB_LOST;
        error_format(&result->error, result->error.code,
                     "%s, and the call cannot run again: there was no memory to back up its output",
                     result->error.message);
    }
}
