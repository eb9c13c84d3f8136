#include "daemon/children/executor/executor.h"

#include <assert.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/array.h"
#include "base/clock.h"
#include "base/log.h"
#include "base/text.h"
#include "base/units.h"
#include "daemon/children/child.h"
#include "daemon/common/event.h"
#include "proto/reason.h"

#define START_TIMEOUT_MS 60000
#define REAP_TIMEOUT_MS 10000
/* Loading an override's code may take this much longer than its launch timeout. */
#define LOAD_ALLOWANCE_MS 500
#define MAX_FAILED_STARTS 3

/*
 * How long an idle executor keeps a GPU that is in exclusive-process mode. That is enough for a
 * trial's next case to arrive, and less than a user's process takes to start.
 */
#define EXCLUSIVE_IDLE_MS 50

/*
 * Estimates of the GPU memory that counts against --gpu-memory. An H100's context takes 262 MiB
 * once its stack is freed. The serving executor also keeps memory to copy tensors through, and
 * libovd in a client loads kernels and keeps a buffer.
 */
#define CONTEXT_BYTES (UINT64_C(288) << 20)
#define EXECUTOR_BYTES (CONTEXT_BYTES + (UINT64_C(96) << 20))
#define JOB_BYTES (UINT64_C(96) << 20)

static void run_next_job(struct executor *executor);

const char *executor_state_name(enum executor_state state)
{
    static const char *const NAMES[] = {"off", "starting", "idle", "busy", "stopping", "stopping"};

    return NAMES[state];
}

static const char *process_name(const struct executor *executor)
{
    return executor->settings.for_trials ? "trial process" : "executor";
}

void executor_report_problem(struct executor *executor, const char *problem)
{
    text_copy_clean(executor->problem, sizeof executor->problem, problem);
    if (!executor->settings.for_trials)
        log_event("error", EVENT_DEVICE_UNHEALTHY, executor->device->name, "%s is unhealthy: %s",
                  executor->device->name, executor->problem);
}

/* Changes state, and sets the deadline that on_overdue acts on. OFF and STUCK have none. */
static void enter(struct executor *executor, enum executor_state state)
{
    executor->state = state;
    uv_idle_stop(&executor->spin);
    if (state == EXECUTOR_STARTING)
        child_set_deadline(executor->child, START_TIMEOUT_MS);
    if (state == EXECUTOR_IDLE)
        child_set_deadline(executor->child, executor->is_exclusive
                                                ? EXCLUSIVE_IDLE_MS
                                                : executor->settings.idle_exit_ms);
    if (state == EXECUTOR_BUSY)
        child_set_deadline(executor->child, executor->launch_timeout_ms
                                                ? executor->launch_timeout_ms
                                                : executor->settings.reference_timeout_ms);
    if (state == EXECUTOR_STOPPING) {
        child_kill(executor->child);
        child_set_deadline(executor->child, REAP_TIMEOUT_MS);
    }
}

/* Call this when the executor has finished starting, or its process is gone. */
static void let_peer_start(struct executor *executor)
{
    if (executor->peer && executor->peer->awaits_peer)
        executor_warm(executor->peer);
}

static void finish_job(struct executor *executor, const struct job_result *result)
{
    struct job *job = executor->job;

    executor->job = NULL;
    if (job) {
        job->state = JOB_IDLE;
        job->finished(job, result);
    }
}

void executor_cancel(struct executor *executor, struct job *job)
{
    assert(job->state == JOB_QUEUED);
    TAILQ_REMOVE(&executor->queue, job, link);
    executor->queued--;
    job->state = JOB_IDLE;
}

static void fail_queue(struct executor *executor, int code)
{
    struct job_result result = {JOB_LOST, .fd = -1};
    struct job *job;

    error_format(&result.error, code, "%s %s: %s", executor->device->name,
                 executor->settings.for_trials ? "has no trial process" : "is unusable",
                 executor->problem);
    while ((job = TAILQ_FIRST(&executor->queue))) {
        executor_cancel(executor, job);
        job->finished(job, &result);
    }
}

static void give_up_starting(struct executor *executor, int code, const char *why)
{
    executor->failed_starts = 0;
    executor_report_problem(executor, why);
    fail_queue(executor, code);
}

/*
 * Records how the running job ends, ahead of killing its process. The job is told only once the
 * process is reaped, when nothing can write its outputs. `reason` is NULL if its code is not to
 * blame.
 */
static void record_outcome(struct executor *executor, const char *reason, const char *detail)
{
    struct job_result *outcome = &executor->outcome;

    *outcome = (struct job_result){reason ? JOB_FAILED : JOB_INTERRUPTED, .fd = -1};
    failure_set(&outcome->failure, reason, "%s", detail);
    outcome->failure.evidence = outcome->error.message;
    error_format(&outcome->error, ERR_DEVICE, "%s", detail);
    if (!executor->settings.for_trials)
        log_event("warning", EVENT_EXECUTOR_RESTART, executor->device->name,
                  "the executor of %s is gone or going: %s", executor->device->name, detail);
}

void executor_interrupt(struct executor *executor, const char *why)
{
    if (executor->state != EXECUTOR_BUSY)
        return;
    record_outcome(executor, NULL, why);
    enter(executor, EXECUTOR_STOPPING);
}

static const char *reason_for(const Ovd__ChildReply *reply, uint32_t finding)
{
    static const char *const REASONS[FINDING_COUNT] = {REASON_LAUNCH_FAULT, REASON_WRONG_RESULT,
                                                       REASON_STRAY_WRITE, REASON_NONDETERMINISTIC};

    return reply->verdict == OVD__CHILD_VERDICT__CHILD_FAULT ? REASONS[finding % FINDING_COUNT]
                                                             : NULL;
}

/* Works out whether the running job, which has failed, may be retried. */
static void assess_failure(struct executor *executor, struct job_result *result)
{
    struct job *job = executor->job;

    if (!job)
        return;
    job->touched |= job->backup_bytes && executor->shm->outputs != SHM_OUTPUTS_UNTOUCHED;
    backup_memory_assess(&executor->backup_memory, job, executor->launch_timeout_ms != 0, result);
}

static void on_task_reply(struct executor *executor, const Ovd__ChildReply *reply, int fd)
{
    struct job_result result = {JOB_DONE, .kernel_us = reply->kernel_us, .fd = fd,
                                .size = reply->size};

    child_unpack(reply->report, &result.report, sizeof result.report);
    if (reply->verdict == OVD__CHILD_VERDICT__CHILD_DONE) {
        if (!executor->is_restoring)
            *executor->problem = '\0';
    } else if (reply->verdict == OVD__CHILD_VERDICT__CHILD_REFUSED) {
        result.end = JOB_REFUSED;
        error_format(&result.error, -(int)reply->error->code, "%s", reply->error->message);
        assess_failure(executor, &result);
    } else {
        record_outcome(executor, reason_for(reply, result.report.finding), reply->error->message);
        executor->outcome.report = result.report;
        enter(executor, EXECUTOR_STOPPING);
        return;
    }
    executor->progress_ns = clock_now_ns();
    enter(executor, EXECUTOR_IDLE);
    finish_job(executor, &result);
}

static void on_reply(void *owner, const Ovd__ChildReply *reply, int fd)
{
    struct executor *executor = owner;
    bool done = reply->verdict == OVD__CHILD_VERDICT__CHILD_DONE;

    if (fd >= 0 && !(done && executor->state == EXECUTOR_BUSY)) {
        close(fd);
        fd = -1;
    }
    if (executor->state == EXECUTOR_BUSY) {
        on_task_reply(executor, reply, fd);
    } else if (executor->state == EXECUTOR_STARTING && done) {
        executor->failed_starts = 0;
        executor->is_exclusive = reply->exclusive;
        enter(executor, EXECUTOR_IDLE);
        let_peer_start(executor);
    } else {
        bool starting = executor->state == EXECUTOR_STARTING;
        enter(executor, EXECUTOR_STOPPING);
        if (starting)
            give_up_starting(executor, -(int)reply->error->code, reply->error->message);
    }
    run_next_job(executor);
}

static enum phase read_phase(const struct executor *executor, uint64_t *since_ns)
{
    uint64_t word = executor->shm->progress, now_ns = clock_now_ns();

    /* A faulty host kernel can overwrite the shared memory, so distrust a time in the future. */
    *since_ns = word > now_ns ? 0 : word;
    return (enum phase)(word & SHM_PHASE_MASK);
}

/*
 * The launch watchdog: kills the process if its current phase has lasted too long, and otherwise
 * sets the next deadline. An override's time counts from its launch, not from when its job was
 * sent.
 */
static void check_job_timeout(struct executor *executor)
{
    char text[UNITS_TEXT_BYTES], detail[FAILURE_DETAIL_BYTES];
    uint64_t since_ns, launch_ms = executor->launch_timeout_ms;
    enum phase phase = read_phase(executor, &since_ns);
    uint64_t allowed_ms =
        !launch_ms || phase == PHASE_OTHER ? executor->settings.reference_timeout_ms
        : phase == PHASE_LOADING           ? launch_ms + LOAD_ALLOWANCE_MS
        : phase == PHASE_DISTURBED ? DISTURBED_TIMEOUT_FACTOR * launch_ms + DISTURBED_ALLOWANCE_MS
                                   : launch_ms;

    if (phase == PHASE_OTHER && since_ns < executor->job_started_ns)
        since_ns = executor->job_started_ns;

    uint64_t left_ms = clock_ms_until(since_ns + allowed_ms * NS_PER_MS);
    if (left_ms) {
        child_set_deadline(executor->child, launch_ms && launch_ms < left_ms ? launch_ms : left_ms);
        return;
    }
    snprintf(detail, sizeof detail, "the %s was still running after %s",
             phase == PHASE_OTHER ? process_name(executor) : "kernel",
             units_format_duration(allowed_ms, text));
    record_outcome(executor, phase == PHASE_OTHER ? NULL : REASON_LAUNCH_TIMEOUT, detail);
    executor->outcome.failure.timeout = true;
    enter(executor, EXECUTOR_STOPPING);
}

static void declare_stuck(struct executor *executor)
{
    enter(executor, EXECUTOR_STUCK);
    executor_report_problem(executor, "its executor has outlived SIGKILL");
    let_peer_start(executor);
    executor->outcome.end = JOB_LOST;
    error_format(&executor->outcome.error, ERR_UNSETTLED,
                 "%s, and its executor cannot be stopped: it may still write",
                 executor->outcome.failure.detail);
    finish_job(executor, &executor->outcome);
    fail_queue(executor, ERR_DEVICE);
}

static void on_overdue(void *owner)
{
    struct executor *executor = owner;

    switch (executor->state) {
    case EXECUTOR_STARTING:
        enter(executor, EXECUTOR_STOPPING);
        give_up_starting(executor, ERR_DEVICE, "its executor did not start in time");
        break;
    case EXECUTOR_IDLE:
        if (!executor->settings.for_trials)
            log_info("the executor of %s is idle, and leaves", executor->device->name);
        enter(executor, EXECUTOR_STOPPING);
        break;
    case EXECUTOR_BUSY:
        check_job_timeout(executor);
        break;
    default:
        declare_stuck(executor);
    }
}

static void on_ended(void *owner, const struct child_end *end)
{
    struct executor *executor = owner;
    enum executor_state last = executor->state;
    char detail[FAILURE_DETAIL_BYTES];
    uint64_t since_ns;
    bool kernel_at_fault =
        last == EXECUTOR_BUSY && !end->outside && read_phase(executor, &since_ns) != PHASE_OTHER;

    executor->child = NULL;
    enter(executor, EXECUTOR_OFF);
    snprintf(detail, sizeof detail, "the %s %s", process_name(executor), end->how);
    /*
     * A host kernel can corrupt its process and so crash a later kernel. If several overrides have
     * run here, blame none: the job is retried in a new process, where a second crash is its own.
     */
    if (executor->ran_other_code && executor->settings.backend == BACKEND_HOST)
        kernel_at_fault = false;
    if (last < EXECUTOR_STOPPING)
        record_outcome(executor, kernel_at_fault ? REASON_LAUNCH_FAULT : NULL, detail);
    assess_failure(executor, &executor->outcome);
    munmap(executor->shm, sizeof *executor->shm);
    if (last == EXECUTOR_STARTING && ++executor->failed_starts == MAX_FAILED_STARTS)
        give_up_starting(executor, ERR_DEVICE, detail);
    if (executor->settings.for_trials)
        let_peer_start(executor);
    finish_job(executor, &executor->outcome);
    run_next_job(executor);
    let_peer_start(executor);
}

/* Creates the memory that is shared with a new process. Returns its descriptor. */
static int map_shm(struct executor *executor, struct error *err)
{
    int fd = memfd_create("ovd-executor-shm", MFD_CLOEXEC);

    executor->shm =
        fd < 0 || ftruncate(fd, sizeof *executor->shm)
            ? MAP_FAILED
            : mmap(NULL, sizeof *executor->shm, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (executor->shm != MAP_FAILED)
        return fd;
    error_format(err, ERR_SYSTEM, "cannot start the executor: %m");
    if (fd >= 0)
        close(fd);
    return ERR_SYSTEM;
}

static int start(struct executor *executor, struct error *err)
{
    static const struct child_events EVENTS = {on_reply, on_overdue, on_ended};
    Ovd__ChildRequest request = OVD__CHILD_REQUEST__INIT;
    Ovd__StartExecutor body = OVD__START_EXECUTOR__INIT;
    int fd = map_shm(executor, err);

    if (fd < 0)
        return fd;

    int rc =
        child_start(executor->settings.loop, executor->settings.for_trials ? "trial" : "executor",
                    &EVENTS, executor, &executor->child, err);
    if (rc) {
        munmap(executor->shm, sizeof *executor->shm);
    } else {
        body.cuda = executor->settings.backend == BACKEND_CUDA;
        body.old_driver = (char *)executor->device->old_driver;
        body.for_trials = executor->settings.for_trials;
        body.spin_ns = executor->settings.spin_ns;
        body.device = (char *)executor->device->name;
        body.target = CHILD_BYTES(&executor->device->target);
        request.body_case = OVD__CHILD_REQUEST__BODY_START;
        request.start = &body;
        child_send(executor->child, &request, fd);
        executor->starts++;
        executor->first_code = 0;
        executor->ran_other_code = false;
        enter(executor, EXECUTOR_STARTING);
    }
    close(fd);
    return rc;
}

/*
 * Whether this executor must wait before it starts a process. A trial executor waits while the
 * serving one starts. The serving one stops any trial process, and waits until that is gone.
 */
static bool must_await_peer(const struct executor *executor)
{
    struct executor *peer = executor->peer;

    if (!peer || executor->settings.for_trials)
        return peer && (peer->state == EXECUTOR_STARTING || peer->awaits_peer);
    if (peer->state != EXECUTOR_OFF && peer->state < EXECUTOR_STOPPING) {
        record_outcome(peer, NULL, "the trial process gave way to the executor");
        peer->outcome.gave_way = true;
        enter(peer, EXECUTOR_STOPPING);
    }
    return peer->state == EXECUTOR_STOPPING;
}

void executor_warm(struct executor *executor)
{
    struct error err;

    /* If this executor fails to start, go on to start a peer that was waiting for it. */
    while (executor && executor->state == EXECUTOR_OFF) {
        executor->awaits_peer = must_await_peer(executor);
        if (executor->awaits_peer || !start(executor, &err))
            return;
        give_up_starting(executor, err.code, err.message);
        executor = executor->peer && executor->peer->awaits_peer ? executor->peer : NULL;
    }
}

uint64_t executor_trial_bytes(const struct executor *executor)
{
    if (!executor->peer)
        return UINT64_MAX;

    uint64_t taken = JOB_BYTES + CONTEXT_BYTES + (executor->peer->child ? EXECUTOR_BYTES : 0);
    return executor->settings.gpu_memory_bytes > taken ? executor->settings.gpu_memory_bytes - taken
                                                       : 0;
}

bool executor_holds(const struct executor *executor, const struct shared_fd *shared)
{
    return executor->child &&
           shared->holder[executor->device->index][executor->settings.for_trials] ==
               executor->starts;
}

static void share_fd(struct executor *executor, struct shared_fd *shared)
{
    Ovd__ChildRequest request = OVD__CHILD_REQUEST__INIT;
    Ovd__ShareFd body = OVD__SHARE_FD__INIT;

    shared->holder[executor->device->index][executor->settings.for_trials] = executor->starts;
    body.id = shared->id;
    body.kind = shared->kind;
    body.size = shared->size;
    request.body_case = OVD__CHILD_REQUEST__BODY_SHARE_FD;
    request.share_fd = &body;
    child_send(executor->child, &request, shared->fd);
}

void executor_revoke(struct executor *executor, struct shared_fd *shared)
{
    Ovd__ChildRequest request = OVD__CHILD_REQUEST__INIT;

    request.body_case = OVD__CHILD_REQUEST__BODY_REVOKE_FD;
    request.revoke_fd = shared->id;
    if (executor_holds(executor, shared)) {
        child_send(executor->child, &request, -1);
        executor->revoke_sent = true;
    }
    shared->holder[executor->device->index][executor->settings.for_trials] = 0;
}

/* Polls the result mailbox on each turn of the loop, for at most settings.spin_ns. */
static void on_spin(uv_idle_t *spin)
{
    struct executor *executor = spin->data;
    struct executor_shm *shm = executor->shm;

    if (!mailbox_is_full(&shm->results) &&
        clock_now_ns() < executor->job_started_ns + executor->settings.spin_ns)
        return;
    uv_idle_stop(spin);
    if (mailbox_close(&shm->results)) {
        Ovd__ChildReply reply = OVD__CHILD_REPLY__INIT;
        reply.verdict = OVD__CHILD_VERDICT__CHILD_DONE;
        reply.kernel_us = shm->kernel_us;
        on_reply(executor, &reply, -1);
    }
}

static void send_assignment(struct executor *executor, const struct assignment *assignment)
{
    Ovd__ChildRequest request = OVD__CHILD_REQUEST__INIT;
    size_t bytes = task_bytes(&assignment->task);
    bool use_mailbox = executor->settings.spin_ns && !executor->revoke_sent;

    executor->revoke_sent = false;
    for (size_t i = 0; i < assignment->shared_fd_count; i++) {
        /* Descriptors go by the socket, so a task that needs a new one must follow it there. */
        if (!executor_holds(executor, assignment->shared_fds[i])) {
            share_fd(executor, assignment->shared_fds[i]);
            use_mailbox = false;
        }
    }
    if (use_mailbox) {
        memcpy(&executor->shm->task, &assignment->task, bytes);
        if (mailbox_fill(&executor->shm->tasks))
            return;
    }
    request.body_case = OVD__CHILD_REQUEST__BODY_TASK;
    request.task = (ProtobufCBinaryData){bytes, (uint8_t *)&assignment->task};
    child_send(executor->child, &request, -1);
}

static void start_job(struct executor *executor, struct job *job)
{
    struct job *before = backup_memory_make_room(&executor->backup_memory, job);
    struct assignment assignment;

    executor->round = job->round;
    if (before)
        job = before;
    else
        executor_cancel(executor, job);
    job->state = JOB_RUNNING;
    memset(&assignment, 0, sizeof assignment);
    job->prepare(job, &assignment);
    backup_memory_assign(&executor->backup_memory, job, &assignment);
    if (job->backup_bytes)
        executor->shm->outputs = SHM_OUTPUTS_UNTOUCHED;
    if (executor->settings.spin_ns)
        mailbox_open(&executor->shm->results);
    send_assignment(executor, &assignment);
    if (assignment.launch_timeout_ms) {
        executor->first_code =
            executor->first_code ? executor->first_code : assignment.task.shared_fd;
        executor->ran_other_code |= executor->first_code != assignment.task.shared_fd;
    }
    executor->job = job;
    executor->is_restoring = assignment.task.kind == TASK_RESTORE;
    executor->job_started_ns = clock_now_ns();
    executor->launch_timeout_ms = assignment.launch_timeout_ms;
    enter(executor, EXECUTOR_BUSY);
    if (executor->settings.spin_ns)
        uv_idle_start(&executor->spin, on_spin);
}

static void run_next_job(struct executor *executor)
{
    if (TAILQ_EMPTY(&executor->queue))
        return;
    if (executor->state == EXECUTOR_IDLE)
        start_job(executor, TAILQ_FIRST(&executor->queue));
    else if (executor->state == EXECUTOR_STUCK)
        fail_queue(executor, ERR_DEVICE);
    else
        executor_warm(executor);
}

/*
 * Inserts a job in round-robin order. Each owner has at most one job in a round, so a long queue
 * delays only the owner that made it.
 */
static void enqueue_fairly(struct executor *executor, struct job *job)
{
    struct job *other = TAILQ_LAST(&executor->queue, job_queue);

    while (other && other->owner != job->owner)
        other = TAILQ_PREV(other, job_queue, link);
    job->round = (other ? other->round : executor->round) + 1;
    other = other ? other : TAILQ_FIRST(&executor->queue);
    while (other && other->round <= job->round)
        other = TAILQ_NEXT(other, link);
    if (other)
        TAILQ_INSERT_BEFORE(other, job, link);
    else
        TAILQ_INSERT_TAIL(&executor->queue, job, link);
}

uint64_t executor_waiting_ms(const struct executor *executor)
{
    return executor->job || executor->queued ? (clock_now_ns() - executor->progress_ns) / NS_PER_MS
                                             : 0;
}

void executor_submit(struct executor *executor, struct job *job, bool retry)
{
    assert(job->state == JOB_IDLE);
    job->state = JOB_QUEUED;
    if (!retry && !executor->job && !executor->queued)
        executor->progress_ns = clock_now_ns();
    if (retry)
        TAILQ_INSERT_HEAD(&executor->queue, job, link);
    else
        enqueue_fairly(executor, job);
    executor->queued++;
    run_next_job(executor);
}

static struct job *next_job(struct backup_memory *backup)
{
    struct executor *executor = CONTAINER_OF(backup, struct executor, backup_memory);

    return executor->job ? executor->job : TAILQ_FIRST(&executor->queue);
}

static void revoke_backup(struct backup_memory *backup)
{
    struct executor *executor = CONTAINER_OF(backup, struct executor, backup_memory);

    /*
     * If the process has a copy, close ours at once. The process's close is then the last one, so
     * the memory is free by the time it takes its next task.
     */
    if (executor->state <= EXECUTOR_BUSY && executor_holds(executor, &backup->memory))
        close(backup->memory.fd);
    else
        shared_fd_close(&backup->memory, executor->settings.loop);
    executor_revoke(executor, &backup->memory);
}

void executor_init(struct executor *executor, const struct executor_settings *settings,
                   const struct device *device)
{
    static const struct backup_memory_hooks HOOKS = {next_job, revoke_backup};
    bool on_gpu = settings->backend == BACKEND_CUDA;

    *executor = (struct executor){.settings = *settings, .device = device};
    TAILQ_INIT(&executor->queue);
    backup_memory_init(&executor->backup_memory, &HOOKS,
                       on_gpu ? SHARED_FD_DEVICE_MEMORY : SHARED_FD_HOST_MEMORY, settings->loop);
    uv_idle_init(settings->loop, &executor->spin);
    executor->spin.data = executor;
}
