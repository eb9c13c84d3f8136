/* Work for an executor, and how it ended. */
#pragma once

#include <sys/queue.h>

#include "daemon/children/executor/check_report.h"
#include "daemon/children/executor/shared_fd.h"
#include "daemon/common/failure.h"

struct assignment {
    struct task task;
    struct shared_fd *loans[OVD_MAX_OPERANDS + 3]; /* and the socket, the code and the backup */
    size_t loan_count;
    uint64_t launch_timeout_ms; /* for an override; 0 for anything else */
};

enum job_end {
    JOB_DONE,
    JOB_REFUSED,     /* it could not start or finish, and the executor is well */
    JOB_FAILED,      /* its code hung or faulted: `failure` has a reason */
    JOB_INTERRUPTED, /* it may run again: the executor died through no fault of the job's, say */
    JOB_LOST,        /* it cannot run again; `failure` may have a reason all the same */
};

/* Nothing of the job is running any more, unless error.code is ERR_UNSETTLED. */
struct job_result {
    enum job_end end;
    struct error error;
    struct failure failure;
    double kernel_us;
    int fd; /* the callee's: allocated memory, or -1 */
    uint64_t size;
    struct check_report report;
    bool gave_way; /* with JOB_INTERRUPTED: it was stopped so that the executor could start */
};

/* The submitter's memory. Unless it is cancelled, `finished` runs once for each submission. */
struct job {
    TAILQ_ENTRY(job) link;
    enum { JOB_IDLE, JOB_QUEUED, JOB_RUNNING } state;
    const void *owner; /* owners take turns, and each one's jobs keep their order */
    uint64_t round;    /* the executor's: the round of turns in which it runs */
    /* Runs when the job's turn comes, so that it can use all that is known by then. */
    void (*prepare)(struct job *job, struct assignment *assignment);
    void (*finished)(struct job *job, const struct job_result *result);
    uint64_t backup_bytes;    /* the room that it needs in the vault */
    unsigned backup_failures; /* enough of them, and it goes without */
    bool touched;             /* a try has got as far as changing the outputs that it updates */
};
