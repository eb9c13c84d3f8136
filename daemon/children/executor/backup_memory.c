#include "daemon/children/executor/backup_memory.h"

#include "base/array.h"

/* The memory is freed this long after the last job that needed at least half of it. */
#define KEEP_MS 2000

/* A GPU rounds an allocation up by as much as this. */
#define ROUNDING_BYTES (2 << 20)

#define SMALL_BYTES (32 << 20)

/* For one job's allocation. An executor's death counts as one failure, and a refusal as all. */
#define MAX_FAILURES 2

static void release(struct backup_memory *backup)
{
    if (!backup->memory.size)
        return;
    uv_timer_stop(&backup->unused);
    backup->hooks->revoke(backup);
    backup->memory = (struct shared_fd){0};
}

static void release_when_unused(struct backup_memory *backup)
{
    const struct job *job = backup->hooks->next_job(backup);

    backup->stale = true;
    if (!job || !job->backup_bytes)
        release(backup);
}

static void on_unused(uv_timer_t *timer)
{
    release_when_unused(CONTAINER_OF(timer, struct backup_memory, unused));
}

void backup_memory_trim(struct backup_memory *backup)
{
    if (backup->memory.size > SMALL_BYTES)
        release_when_unused(backup);
}

static void keep(struct backup_memory *backup)
{
    backup->stale = false;
    uv_timer_start(&backup->unused, on_unused, KEEP_MS, KEEP_MS);
}

static void prepare(struct job *job, struct assignment *assignment)
{
    assignment->task.kind = TASK_ALLOCATE;
    assignment->task.size = CONTAINER_OF(job, struct backup_memory, allocation)->wanted_bytes;
}

static void on_allocated(struct job *job, const struct job_result *result)
{
    struct backup_memory *backup = CONTAINER_OF(job, struct backup_memory, allocation);
    struct job *waiting = backup->hooks->next_job(backup);

    if (result->end != JOB_DONE || result->fd < 0) {
        /* The job that needed the memory may have been cancelled since. */
        if (waiting && waiting->backup_bytes >= backup->wanted_bytes)
            waiting->backup_failures += result->end == JOB_INTERRUPTED ? 1 : MAX_FAILURES;
        return;
    }
    backup->memory = shared_fd_new(backup->kind, result->fd, result->size);
    keep(backup);
}

void backup_memory_init(struct backup_memory *backup, const struct backup_memory_hooks *hooks,
                        enum shared_fd_kind kind, uv_loop_t *loop)
{
    *backup = (struct backup_memory){hooks, kind,
                                     .allocation = {.prepare = prepare, .finished = on_allocated}};
    uv_timer_init(loop, &backup->unused);
}

struct job *backup_memory_make_room(struct backup_memory *backup, const struct job *job)
{
    if (backup->stale && !job->touched)
        release(backup);
    if (job->backup_bytes <= backup->memory.size || job->backup_failures >= MAX_FAILURES)
        return NULL;
    release(backup);
    backup->wanted_bytes = job->backup_bytes;
    return &backup->allocation;
}

void backup_memory_assign(struct backup_memory *backup, const struct job *job,
                          struct assignment *assignment)
{
    if (!job->backup_bytes || job->backup_bytes > backup->memory.size)
        return;
    assignment->task.backup = backup->memory.id;
    assignment->task.restore = job->touched;
    assignment->shared_fds[assignment->shared_fd_count++] = &backup->memory;
    if (2 * job->backup_bytes + ROUNDING_BYTES >= backup->memory.size)
        keep(backup);
}

/*
 * Whether freeing the backup memory could let a job run that lacked memory. It cannot help an
 * override that updates its outputs, as only the reference may do that without a backup.
 */
static bool is_in_the_way(const struct backup_memory *backup, const struct job *job,
                          bool is_override, const struct job_result *result)
{
    return result->end == JOB_REFUSED && result->error.code == ERR_MEMORY && backup->memory.size &&
           !job->touched && !(job->backup_bytes && is_override);
}

void backup_memory_assess(struct backup_memory *backup, struct job *job, bool is_override,
                          struct job_result *result)
{
    if (job->touched && job->backup_bytes > backup->memory.size) {
        result->end = JOB_LOST;
        error_format(&result->error, result->error.code,
                     "%s, and the call cannot run again: there was no memory to back up its output",
                     result->error.message);
    } else if (is_in_the_way(backup, job, is_override, result)) {
        release(backup);
        job->backup_failures = MAX_FAILURES;
        result->end = JOB_INTERRUPTED;
    }
}
