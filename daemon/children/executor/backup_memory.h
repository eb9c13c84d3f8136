/*
 * The memory in which one device's executor backs up the outputs that a call updates. The
 * supervisor owns it, so the backup survives a crash of the executor. One block is enough, because
 * jobs run one at a time and a retry always runs next.
 */
#pragma once

#include "daemon/children/executor/job.h"

struct backup_memory;

/* What the executor does for its backup memory. */
struct backup_memory_hooks {
    /* The running job, or else the first in the queue, or NULL. */
    struct job *(*next_job)(struct backup_memory *backup);
    /* Closes backup->memory, and revokes the executor process's copy. */
    void (*revoke)(struct backup_memory *backup);
};

struct backup_memory {
    const struct backup_memory_hooks *hooks;
    enum shared_fd_kind kind;
    struct shared_fd memory; /* its size is 0 while there is none */
    struct job allocation;
    uint64_t wanted_bytes;
    bool stale; /* free the memory as soon as no job depends on it */
    uv_timer_t unused;
};

void backup_memory_init(struct backup_memory *backup, const struct backup_memory_hooks *hooks,
                        enum shared_fd_kind kind, uv_loop_t *loop);

/* Frees the memory as soon as no job depends on it, unless it is small. */
void backup_memory_trim(struct backup_memory *backup);

/* Returns a job that must run before `job`, to allocate the memory that it needs. Or NULL. */
struct job *backup_memory_make_room(struct backup_memory *backup, const struct job *job);

/* Adds the memory to a job's assignment, if the job needs it and it is large enough. */
void backup_memory_assign(struct backup_memory *backup, const struct job *job,
                          struct assignment *assignment);

/*
 * Corrects the result of a job that failed, once none of its code runs. The job is JOB_LOST if it
 * changed outputs that have no backup. If it lacked memory that the backup was taking, that is
 * freed, and the job is JOB_INTERRUPTED so that it runs again.
 */
void backup_memory_assess(struct backup_memory *backup, struct job *job, bool is_override,
                          struct job_result *result);
