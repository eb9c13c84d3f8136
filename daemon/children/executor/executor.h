/* One device's executor, from the supervisor's side: its queue, its life and the launch watchdog.
 */
#pragma once

#include "daemon/children/executor/backup_memory.h"
#include "daemon/children/executor/executor_shm.h"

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
    bool for_trials; /* it is never lent a client's memory, and leaves logging to its jobs */
    uint64_t idle_exit_ms;
    uint64_t spin_ns;
    uint64_t reference_timeout_ms; /* also bounds starting, mapping and copying */
    uint64_t gpu_memory_bytes;     /* for it and its peer together */
};

struct executor {
    struct executor_settings settings;
    const struct device *device;
    /*
     * On a GPU, the trial process of an executor, or the other way round; else NULL. A context
     * takes twice its size while it is being made, so the two never start at once, and a trial
     * gives way.
     */
    struct executor *peer;
    bool awaits_peer;
    enum executor_state state;
    struct child *child;
    uint32_t life; /* counts its processes */
    unsigned failed_starts;
    uint64_t first_code; /* the first override's code that this process has run, or 0 */
    bool shared;         /* it has run other such code too */
    bool is_exclusive;   /* its process keeps all others off the device */
    bool is_restoring;   /* the running job is a TASK_RESTORE, which says nothing of its health */
    bool recalled;       /* the next task must follow a recall, as it may need that memory */
    struct desk *desk;
    uv_idle_t spin;                   /* polls the desk for the running job's result */
    TAILQ_HEAD(job_queue, job) queue; /* in order of round */
    unsigned queued;
    uint64_t round;       /* of the last job to start */
    uint64_t progress_ns; /* when it last answered for a job, or was given one when it had none */
    struct job *job;
    struct backup_memory backup_memory;
    uint64_t job_started_ns, launch_timeout_ms;
    struct job_result verdict; /* while stopping: what to tell the job once the process is reaped */
    char problem[FAILURE_DETAIL_BYTES]; /* why the device is unhealthy, until a job succeeds */
};

void executor_init(struct executor *executor, const struct executor_settings *settings,
                   const struct device *device);

/* Starts the process if there is none, ahead of a job. */
void executor_warm(struct executor *executor);

/*
 * A retry goes to the front, and must be submitted from `finished`, before another job can use the
 * vault. `finished` may run before this returns.
 */
void executor_submit(struct executor *executor, struct job *job, bool retry);

/* For a job that is JOB_QUEUED. */
void executor_cancel(struct executor *executor, struct job *job);

/* Kills the process under the running job, which ends as JOB_INTERRUPTED unless it had failed. */
void executor_interrupt(struct executor *executor, const char *why);

bool executor_holds(const struct executor *executor, const struct shared_fd *loan);
void executor_recall(struct executor *executor, struct shared_fd *loan);

/* The memory that a trial may take now, besides the contexts. UINT64_MAX if it has no peer. */
uint64_t executor_trial_bytes(const struct executor *executor);

/* For how long it has had work, and finished none. */
uint64_t executor_waiting_ms(const struct executor *executor);

void executor_report_problem(struct executor *executor, const char *problem);
const char *executor_state_name(enum executor_state state);
