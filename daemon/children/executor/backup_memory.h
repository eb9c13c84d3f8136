/*
 * The memory in which one device's executor backs up the outputs that a call updates. The
 * supervisor holds it, so it outlives the executor. One is enough, as jobs run one at a time and a
 * retry is always next.
 */
#pragma once

#include "daemon/children/executor/job.h"

struct executor;

struct backup_memory {
    struct executor *executor;
    struct shared_fd memory; /* its size is 0 while there is none */
    struct job allocation;
    uint64_t wanted_bytes;
    bool stale; /* to be given back as soon as no job depends on it */
    uv_timer_t unused;
};

void backup_memory_init(struct backup_memory *vault, struct executor *executor);

/* Gives the memory back as soon as no job depends on it, unless there is little. */
void backup_memory_trim(struct backup_memory *vault);

/* A job that must run before this one, to make room for it. NULL if there is no need. */
struct job *backup_memory_make_room(struct backup_memory *vault, const struct job *job);

/* Adds the memory to a job's assignment, if the job needs it and there is room. */
void backup_memory_lend(struct backup_memory *vault, const struct job *job,
                        struct assignment *assignment);

/*
 * For a job that did not succeed, once nothing of it runs. Forbids a retry that would be wrong, and
 * asks for one if the vault itself took the memory that the job lacked.
 */
void backup_memory_assess(struct backup_memory *vault, struct job *job, struct job_result *result);
