/*
 * One device's executor, as the supervisor sees it: a queue of jobs, the child process that runs
 * them one at a time, and the watchdog that kills and replaces that process.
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
    /* A trial executor never gets a client's memory, and leaves logging to its jobs. */
    bool for_trials;
    uint64_t idle_exit_ms;
    /* How long each side polls its mailbox before it sleeps on the socket. 0 for no polling. */
    uint64_t spin_ns;
    uint64_t reference_timeout_ms; /* also bounds starting, mapping and copying */
    uint64_t gpu_memory_bytes;     /* for this executor and its peer together */
};

struct executor {
    struct executor_settings settings;
    const struct device *device;
    /*
     * On a GPU, the serving executor and the trial executor are each other's peer. Elsewhere this
     * is NULL. A CUDA context takes twice its size while it is being created, so the two never
     * start at once, and a trial process is stopped to let the serving one start.
     */
    struct executor *peer;
    bool awaits_peer;
    enum executor_state state;
    struct child *child;
    /* How many processes it has started. This also identifies the current one. */
    uint32_t starts;
    unsigned failed_starts;
    /* The id of the first override code that this process ran, or 0. */
    uint64_t first_code;
    bool ran_other_code; /* this process has run other override code too */
    bool is_exclusive;   /* the process keeps all other processes off the GPU */
    /* The running job is a TASK_RESTORE, whose success does not clear `problem`. */
    bool is_restoring;
    /*
     * A revocation went by the socket. The next task must not overtake it by the mailbox, as the
     * task may need the memory that the revocation frees.
     */
    bool revoke_sent;
    struct executor_shm *shm;
    uv_idle_t spin;                   /* polls for the running job's result */
    TAILQ_HEAD(job_queue, job) queue; /* sorted by job->round */
    unsigned queued;
    uint64_t round;       /* the round of the job that started last */
    uint64_t progress_ns; /* when a job last finished, or arrived at an idle executor */
    struct job *job;
    struct backup_memory backup_memory;
    uint64_t job_started_ns, launch_timeout_ms;
    /* While stopping: what to tell the running job once the process is reaped. */
    struct job_result outcome;
    char problem[FAILURE_DETAIL_BYTES]; /* why the device is unhealthy, until a job succeeds */
};

void executor_init(struct executor *executor, const struct executor_settings *settings,
                   const struct device *device);

/* Starts the process if there is none, so that a later job need not wait for it. */
void executor_warm(struct executor *executor);

/*
 * Queues a job. job->finished may run before this returns. A retry goes to the front. It must be
 * submitted from job->finished, before another job can overwrite the backup memory.
 */
void executor_submit(struct executor *executor, struct job *job, bool retry);

/* Takes a JOB_QUEUED job off the queue. Its `finished` does not run. */
void executor_cancel(struct executor *executor, struct job *job);

/* Kills the process under the running job, which ends as JOB_INTERRUPTED unless it had failed. */
void executor_interrupt(struct executor *executor, const char *why);

/* Whether the current process has a copy of the descriptor. */
bool executor_holds(const struct executor *executor, const struct shared_fd *shared);
/* Tells the current process to unmap and close its copy of the descriptor, if it has one. */
void executor_revoke(struct executor *executor, struct shared_fd *shared);

/* The GPU memory that --gpu-memory leaves for a trial's tensors. UINT64_MAX without a peer. */
uint64_t executor_trial_bytes(const struct executor *executor);

/* How long the executor has had work without finishing any. 0 if it has none. */
uint64_t executor_waiting_ms(const struct executor *executor);

/* Marks the device as unhealthy, until a job next succeeds. */
void executor_report_problem(struct executor *executor, const char *problem);
const char *executor_state_name(enum executor_state state);
