#include "daemon/children/executor/backup_memory.h"

#include <unistd.h>

#include "base/array.h"
#include "daemon/children/executor/executor.h"

/* The memory is given back this long after the last job that needed much of it. */
#define BACKUP_MEMORY_KEEP_MS 2000

/* A job needs much of it if it needs half, give or take a GPU's rounding. */
#define BACKUP_MEMORY_SLACK_BYTES (2 << 20)

#define BACKUP_MEMORY_SMALL_BYTES (32 << 20)

/* An executor that dies while allocating counts one. A refusal counts as all of them. */
#define MAX_FAILURES 2

static void release(struct backup_memory *vault)
{
    struct executor *executor = vault->executor;

    if (!vault->memory.size)
        return;
    uv_timer_stop(&vault->unused);
    /* If the executor lets go last, the memory is free by the time it takes its next task. */
    if (executor->state <= EXECUTOR_BUSY && executor_holds(executor, &vault->memory))
        close(vault->memory.fd);
    else
        shared_fd_close(&vault->memory, executor->settings.loop);
    executor_recall(executor, &vault->memory);
    vault->memory = (struct shared_fd){0};
}

static void give_back(struct backup_memory *vault)
{
    const struct executor *executor = vault->executor;
    const struct job *job = executor->job ? executor->job : TAILQ_FIRST(&executor->queue);

    vault->stale = true;
    if (!job || !job->backup_bytes)
        release(vault);
}

static void on_unused(uv_timer_t *timer)
{
    give_back(CONTAINER_OF(timer, struct backup_memory, unused));
}

void backup_memory_trim(struct backup_memory *vault)
{
    if (vault->memory.size > BACKUP_MEMORY_SMALL_BYTES)
        give_back(vault);
}

static void keep(struct backup_memory *vault)
{
    vault->stale = false;
    uv_timer_start(&vault->unused, on_unused, BACKUP_MEMORY_KEEP_MS, BACKUP_MEMORY_KEEP_MS);
}

static void prepare(struct job *job, struct assignment *assignment)
{
    assignment->task.kind = TASK_ALLOCATE;
    assignment->task.size = CONTAINER_OF(job, struct backup_memory, allocation)->wanted_bytes;
}

static void finished(struct job *job, const struct job_result *result)
{
    struct backup_memory *vault = CONTAINER_OF(job, struct backup_memory, allocation);
    bool on_gpu = vault->executor->settings.backend == BACKEND_CUDA;
    struct job *waiting = TAILQ_FIRST(&vault->executor->queue);

    if (result->end != JOB_DONE || result->fd < 0) {
        /* The job that asked may have been cancelled since. */
        if (waiting && waiting->backup_bytes >= vault->wanted_bytes)
            waiting->backup_failures += result->end == JOB_INTERRUPTED ? 1 : MAX_FAILURES;
        return;
    }
    vault->memory = shared_fd_new(on_gpu ? SHARED_FD_DEVICE_MEMORY : SHARED_FD_HOST_MEMORY,
                                  result->fd, result->size);
    keep(vault);
}

void backup_memory_init(struct backup_memory *vault, struct executor *executor)
{
    *vault =
        (struct backup_memory){executor, .allocation = {.prepare = prepare, .finished = finished}};
    uv_timer_init(executor->settings.loop, &vault->unused);
}

struct job *backup_memory_make_room(struct backup_memory *vault, const struct job *job)
{
    if (vault->stale && !job->touched)
        release(vault);
    if (job->backup_bytes <= vault->memory.size || job->backup_failures >= MAX_FAILURES)
        return NULL;
    release(vault);
    vault->wanted_bytes = job->backup_bytes;
    return &vault->allocation;
}

void backup_memory_lend(struct backup_memory *vault, const struct job *job,
                        struct assignment *assignment)
{
    if (!job->backup_bytes)
        return;
    vault->executor->desk->outputs = DESK_UNTOUCHED;
    if (job->backup_bytes > vault->memory.size)
        return;
    assignment->task.backup = vault->memory.id;
    assignment->task.restore = job->touched;
    assignment->loans[assignment->loan_count++] = &vault->memory;
    if (2 * job->backup_bytes + BACKUP_MEMORY_SLACK_BYTES >= vault->memory.size)
        keep(vault);
}

/* Not for an override that needs it, which may not run without. */
static bool is_in_the_way(const struct backup_memory *vault, const struct job *job,
                          const struct job_result *result)
{
    return result->end == JOB_REFUSED && result->error.code == ERR_MEMORY && vault->memory.size &&
           !job->touched && !(job->backup_bytes && vault->executor->launch_timeout_ms);
}

void backup_memory_assess(struct backup_memory *vault, struct job *job, struct job_result *result)
{
    if (!job)
        return;
    job->touched |= job->backup_bytes && vault->executor->desk->outputs != DESK_UNTOUCHED;
    if (job->touched && job->backup_bytes > vault->memory.size) {
        result->end = JOB_LOST;
        error_format(&result->error, result->error.code,
                     "%s, and the call cannot run again: there was no memory to back up its output",
                     result->error.message);
    } else if (is_in_the_way(vault, job, result)) {
        release(vault);
        job->backup_failures = MAX_FAILURES;
        result->end = JOB_INTERRUPTED;
    }
}
