/*
 * The memory in which one device's executor backs up the outputs that a call updates. The
 * supervisor holds it, so it outlives the executor. One is enough, as jobs run one at a time and a
 * retry is always next.
 */
#pragma once

#include "daemon/children/executor/job.h"

struct executor;

struct vault {
    struct executor *executor;
    struct loan memory; /* its size is 0 while there is none */
    struct job allocation;
    uint64_t wanted_bytes;
    bool stale; /* to be given back as soon as no job depends on it */
    uv_timer_t unused;
};

void vault_init(struct vault *vault, struct executor *executor);

/* Gives the memory back as soon as no job depends on it, unless there is little. */
void vault_trim(struct vault *vault);

/* A job that must run before this one, to make room for it. NULL if there is no need. */
struct job *vault_make_room(struct vault *vault, const struct job *job);

/* Adds the memory to a job's assignment, if the job needs it and there is room. */
void vault_lend(struct vault *vault, const struct job *job, struct assignment *assignment);

/*
 * For a job that did not succeed, once nothing of it runs. Forbids a retry that would be wrong, and
 * asks for one if the vault itself took the memory that the job lacked.
 */
void vault_assess(struct vault *vault, struct job *job, struct job_result *result);
