/* One device's executor, from the supervisor's side: its queue, its life and the launch watchdog.
 */
#pragma once

#include <sys/queue.h>
#include <uv.h>

#include "daemon/executor/desk.h"
#include "daemon/failure.h"
#include "daemon/machine/machine.h"

/* The owner closes `fd`, after executor_recall on every executor. */
struct loan {
    uint64_t id;
    enum loan_kind kind;
    int fd;
    uint64_t size;
    uint32_t
        holder[MACHINE_MAX_DEVICES]; /* for each device, the life of its executor that has it */
};

struct loan executor_loan(enum loan_kind kind, int fd, uint64_t size);

struct assignment {
    struct task task;
    struct loan *loans[OVD_MAX_OPERANDS + 2];
    size_t loan_count;
    uint64_t launch_timeout_ms; /* for an override; 0 for anything else */
};

enum job_end {
    JOB_DONE,
    JOB_REFUSED,     /* it could not start or finish, and the executor is well */
    JOB_FAILED,      /* its code hung or faulted: `failure` has a reason */
    JOB_INTERRUPTED, /* the executor died through no fault of the job's */
    JOB_LOST,        /* the device is unusable; `failure` may have a reason all the same */
};

/* Nothing of the job is running any more, unless error.code is ERR_UNSETTLED. */
struct job_result {
    enum job_end end;
    struct error error;
    struct failure failure;
    double kernel_us;
    int fd; /* the callee's: allocated memory, or -1 */
    uint64_t size;
};

/* The submitter's memory. Unless it is cancelled, `finished` runs once for each submission. */
struct job {
    TAILQ_ENTRY(job) link;
    enum { JOB_IDLE, JOB_QUEUED, JOB_RUNNING } state;
    /* Runs when the job's turn comes, so that it can use all that is known by then. */
    void (*prepare)(struct job *job, struct assignment *assignment);
    void (*finished)(struct job *job, const struct job_result *result);
};

enum executor_state {
    EXECUTOR_OFF,
    EXECUTOR_STARTING,
    EXECUTOR_IDLE,
    EXECUTOR_BUSY,
    EXECUTOR_STOPPING,
    EXECUTOR_STUCK, /* killed, but still not reaped */
};

struct executor_settings {
    uv_loop_t *loop;
    enum backend backend;
    uint64_t idle_exit_ms;
    uint64_t spin_ns;
    uint64_t reference_timeout_ms; /* also bounds starting, mapping and copying */
};

struct executor {
    struct executor_settings settings;
    const struct device *device;
    enum executor_state state;
    struct child *child;
    uint32_t life; /* counts its processes */
    unsigned failed_starts;
    uint64_t first_code; /* the first override's code that this process has run, or 0 */
    bool shared;         /* it has run other such code too */
    struct desk *desk;
    uv_idle_t spin; /* polls the desk for the running job's result */
    TAILQ_HEAD(, job) queue;
    unsigned queued;
    struct job *job;
    uint64_t job_started_ns, launch_timeout_ms;
    struct job_result verdict; /* while stopping: what to tell the job once the process is reaped */
    char problem[FAILURE_DETAIL_BYTES]; /* why the device is unhealthy, until a job succeeds */
};

void executor_init(struct executor *executor, const struct executor_settings *settings,
                   const struct device *device);

/* Starts the process if there is none, ahead of a job. */
void executor_warm(struct executor *executor);

/* A retry goes to the front. `finished` may run before this returns. */
void executor_submit(struct executor *executor, struct job *job, bool retry);

/* For a job that is JOB_QUEUED. */
void executor_cancel(struct executor *executor, struct job *job);

bool executor_holds(const struct executor *executor, const struct loan *loan);
void executor_recall(struct executor *executor, struct loan *loan);

void executor_report_problem(struct executor *executor, const char *problem);
const char *executor_state_name(enum executor_state state);
