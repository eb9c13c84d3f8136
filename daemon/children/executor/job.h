/* A job: one piece of work in an executor's queue, and how it ended. */
#pragma once

#include <sys/queue.h>

#include "daemon/children/executor/check_report.h"
#include "daemon/children/executor/shared_fd.h"
#include "daemon/common/failure.h"

/* What a job sends to the executor when its turn comes. */
struct assignment {
    struct task task;
    /* What the task needs: its operands, the client's socket, the code and the backup. */
    struct shared_fd *shared_fds[OVD_MAX_OPERANDS + 3];
    size_t shared_fd_count;
    uint64_t launch_timeout_ms; /* for an override; 0 for anything else */
};

enum job_end {
    JOB_DONE,
    JOB_REFUSED,     /* it could not start or finish, but the executor lives on */
    JOB_FAILED,      /* its code hung or faulted: `failure` has a reason */
    JOB_INTERRUPTED, /* it may be retried, as when the executor died for another reason */
    JOB_LOST,        /* it must not be retried; `failure` may still have a reason */
};

/* When a job gets its result, none of its code is running, unless error.code is ERR_UNSETTLED. */
struct job_result {
    enum job_end end;
    struct error error;
    struct failure failure;
    double kernel_us;
    int fd; /* TASK_ALLOCATE's memory, which `finished` then owns; or -1 */
    uint64_t size;
    struct check_report report;
    bool gave_way; /* with JOB_INTERRUPTED: a trial made way for the serving executor */
};

/* The submitter owns the job. `finished` runs once for each submission that is not cancelled. */
struct job {
    TAILQ_ENTRY(job) link;
    enum { JOB_IDLE, JOB_QUEUED, JOB_RUNNING } state;
    const void *owner; /* owners take turns, and each one's jobs keep their order */
    uint64_t round;    /* set by the executor: the round-robin round in which it runs */
    /* Fills in the assignment. It runs when the job's turn comes, so it sees the latest state. */
    void (*prepare)(struct job *job, struct assignment *assignment);
    void (*finished)(struct job *job, const struct job_result *result);
    uint64_t backup_bytes;    /* the backup memory that it needs */
    unsigned backup_failures; /* failures to allocate that; after too many, it gets none */
    bool touched;             /* an earlier try may have changed the outputs that it updates */
};
