/*
 * A request to run an op in an executor. The functions are in the order in which they happen:
 * decode the call, wait for an override if asked to, queue a job, choose the code at the job's
 * turn, and reply. The last ones handle failure: deny, fall back to the reference, and restore
 * outputs.
 */
#include <stdlib.h>
#include <sys/param.h>

#include "base/alloc.h"
#include "base/array.h"
#include "daemon/children/executor/backup_size.h"
#include "daemon/children/executor/restore.h"
#include "daemon/dispatch/audit.h"
#include "daemon/dispatch/decide.h"
#include "daemon/dispatch/decode.h"
#include "daemon/dispatch/denials.h"
#include "daemon/dispatch/replan.h"
#include "daemon/dispatch/route.h"
#include "daemon/monitor/monitor.h"
#include "daemon/requests/handlers.h"
#include "daemon/requests/wait_deadline.h"
#include "proto/reason.h"

/* How many executors may die under one request, with no override to blame, before it fails. */
#define MAX_INTERRUPTIONS 4

#define MAX_RESTORE_TRIES 2

/* RUN_RESTORING: the run has failed for good, and the outputs that it updates are put back. */
enum run_phase { RUN_DECIDING, RUN_EXECUTING, RUN_RESTORING, RUN_REPLYING };

struct run {
    struct request request;
    struct job job;
    enum run_phase phase;
    struct decoded_run decoded;
    struct known_call *known;
    struct executor *executor;
    struct preferences preferences;
    bool wait, gpu_clock;
    bool reference_only; /* the outcome is final, and the reference serves */
    /* The override that the job is running; NULL for the reference. */
    struct call_candidate *candidate;
    struct audit audit;
    int interruptions;
    bool reference_faulted;
    bool is_retry;
    int restore_tries;
    struct error failure; /* what to reply once the outputs are back */
    struct outcome outcome;
    double kernel_us;
};

static void wait_or_submit(struct run *run);
static void submit(struct run *run, bool retry);
static void watch_job(struct run *run);
static void resume(struct request *request);
static void on_turn(struct job *job, struct assignment *assignment);
static void choose_code(struct run *run, struct assignment *assignment);
static bool should_audit(struct run *run);
static void on_finished(struct job *job, const struct job_result *result);
static void reply(struct run *run);
static void release(struct request *request);
static bool override_failed(struct run *run, const struct job_result *result);
static void deny(struct run *run, enum denylist_scope scope, const struct failure *failure);
static void fall_back(struct run *run, const char *reason, const char *detail, const char *denial);
static bool reference_failed(struct run *run, const struct job_result *result);
static void fail_late(struct run *run);
static void fail(struct run *run, bool has_executor);
static void restore_without_executor(struct run *run);

int run_begin(struct incoming *in, struct error *err)
{
    static const struct request_kind KIND = {sizeof(struct run), resume, release};
    struct dispatcher *dispatcher = in->client->server->dispatcher;
    const Ovd__Run *message = in->message->run;
    struct decoded_run decoded;
    int rc = decode_run(&dispatcher->machine, in->client->buffers, message, &decoded, err);

    dispatcher->counters.requests++;
    dispatcher->counters.errors += rc != 0;
    if (rc)
        return rc;

    struct run *run = request_new(in, &KIND);
    run->job = (struct job){.owner = in->client,
                            .prepare = on_turn,
                            .finished = on_finished,
                            .backup_bytes = backup_bytes(decoded.call.op, &decoded.call.problem)};
    run->request.delays_shutdown = run->job.backup_bytes != 0;
    run->decoded = decoded;
    run->known = known_call_get(dispatcher, &decoded.call, decoded.device, in->client->peer.uid);
    run->executor = &dispatcher->executors[decoded.device->index];
    run->preferences.only = *message->only ? alloc_string(message->only) : NULL;
    run->wait = message->wait;
    run->gpu_clock = message->gpu_clock;
    if (message->reference)
        fall_back(run, REASON_POLICY, DECODE_ASKED_FOR_REFERENCE, "");
    executor_warm(run->executor);
    wait_or_submit(run);
    return 0;
}

/* Waits for an override to become ready, if the policy or the request says to. Else submits. */
static void wait_or_submit(struct run *run)
{
    uint64_t until_ns = 0;

    if (!run->reference_only && !request_is_abandoned(&run->request)) {
        struct decision decision;

        decide_and_start(run->known, run->request.started_ns, run->preferences, &decision);
        until_ns = wait_deadline_of(&run->request, &decision, run->wait, 0).until_ns;
    }
    if (clock_now_ns() < until_ns)
        request_wait(&run->request, until_ns);
    else
        submit(run, false);
}

static void submit(struct run *run, bool retry)
{
    run->phase = RUN_EXECUTING;
    run->is_retry = retry;
    if (request_is_abandoned(&run->request)) {
        fail_late(run);
        return;
    }
    executor_submit(run->executor, &run->job, retry);
    if (run->phase == RUN_EXECUTING)
        watch_job(run);
}

/*
 * Cancels a queued job that nobody waits for. At shutdown, interrupts a running job that updates
 * outputs, so that they are restored: the client is cut off, and could not learn that it succeeded.
 */
static void watch_job(struct run *run)
{
    if (run->job.state == JOB_QUEUED && request_is_abandoned(&run->request)) {
        executor_cancel(run->executor, &run->job);
        fail_late(run);
    } else if (run->job.state == JOB_QUEUED) {
        request_wait(&run->request, CLOCK_NEVER);
    } else if (run->job.state == JOB_RUNNING && run->job.backup_bytes &&
               run->request.client->server->stopping) {
        executor_interrupt(run->executor, "the daemon is shutting down");
    }
}

static void resume(struct request *request)
{
    struct run *run = (struct run *)request;

    if (run->phase == RUN_DECIDING)
        wait_or_submit(run);
    else if (run->phase == RUN_EXECUTING)
        watch_job(run);
    else if (run->phase == RUN_REPLYING)
        reply(run);
}

/* The job's turn has come: tells the executor what to run, and on which buffers. */
static void on_turn(struct job *job, struct assignment *assignment)
{
    struct run *run = CONTAINER_OF(job, struct run, job);
    const struct call *call = &run->decoded.call;
    struct task *task = &assignment->task;

    task->kind = run->phase == RUN_RESTORING ? TASK_RESTORE : TASK_RUN;
    task->deadline_ns = run->request.deadline_ns;
    text_copy(task->op, sizeof task->op, call->op->name);
    task->problem = call->problem;
    task->gpu_clock = run->gpu_clock;
    client_send_watch(run->request.client, run->executor);
    assignment->shared_fds[assignment->shared_fd_count++] = &run->request.client->socket;
    for (int i = 0; i < OVD_MAX_OPERANDS; i++) {
        struct buffer *buffer = run->decoded.buffers[i];
        if (buffer) {
            task->places[i] = (struct place){buffer->memory.id, call->places[i].offset};
            assignment->shared_fds[assignment->shared_fd_count++] = &buffer->memory;
        }
    }
    run->candidate = NULL;
    run->audit = (struct audit){AUDIT_NONE};
    if (task->kind == TASK_RUN && !run->reference_only)
        choose_code(run, assignment);
    server_stay_awake(run->request.client->server);
}

/* Decides again, because the override may have been denied while the job was queued. */
static void choose_code(struct run *run, struct assignment *assignment)
{
    struct decision decision;

    decide_and_start(run->known, run->request.started_ns, run->preferences, &decision);
    decide_outcome(&decision, &run->outcome);
    if (decision.choice.serves == CHOICE_NONE)
        return;

    const struct policy_settings *settings = decision.match.settings;
    run->candidate = decision.candidates[decision.choice.serves];
    assignment->launch_timeout_ms = settings->launch_timeout_ms;
    assignment->task.plan = *run->candidate->plan;
    assignment->task.shared_fd = run->candidate->variant->code.id;
    assignment->shared_fds[assignment->shared_fd_count++] = &run->candidate->variant->code;
    if (should_audit(run)) {
        assignment->task.kind = TASK_AUDIT;
        assignment->task.check_options.memory_bytes = settings->trial_memory_bytes;
    }
}

/* The earliest deadline of this run and of those that are queued behind it. */
static uint64_t earliest_deadline_ns(const struct run *run)
{
    uint64_t earliest_ns = run->request.deadline_ns;
    const struct job *job;

    TAILQ_FOREACH (job, &run->executor->queue, link) {
        if (job->prepare == on_turn)
            earliest_ns = MIN(earliest_ns, CONTAINER_OF(job, struct run, job)->request.deadline_ns);
    }
    return earliest_ns;
}

static bool should_audit(struct run *run)
{
    enum audit_kind kind = audit_due(run->candidate, run->request.client->peer.uid, run->is_retry);

    return kind != AUDIT_NONE &&
           audit_begin(&run->audit, kind, run->candidate, earliest_deadline_ns(run));
}

static void on_finished(struct job *job, const struct job_result *result)
{
    struct run *run = CONTAINER_OF(job, struct run, job);

    if (run->phase == RUN_RESTORING) {
        if (result->error.code == ERR_UNSETTLED)
            run->failure = result->error;
        if (result->end == JOB_DONE)
            request_fail(&run->request, &run->failure);
        else
            fail(run, result->end != JOB_LOST);
        return;
    }
    if (run->audit.kind != AUDIT_NONE)
        audit_end(&run->audit, run->candidate, result);
    if (result->end == JOB_DONE) {
        run->phase = RUN_REPLYING;
        run->kernel_us = result->kernel_us;
        reply(run);
        return;
    }

    run->failure = result->error;

    bool again = run->candidate ? override_failed(run, result) : reference_failed(run, result);
    run->candidate = NULL;
    if (again)
        submit(run, true);
    else if (run->failure.code == ERR_TIMEOUT)
        fail_late(run);
    else
        fail(run, result->end != JOB_LOST);
}

/* A reply that names a denial waits until that is on disk, so this may run more than once. */
static void reply(struct run *run)
{
    struct dispatcher *dispatcher = run->known->dispatcher;
    const char *reason = run->outcome.reason;

    if (*run->outcome.denial && request_awaits_store(&run->request))
        return;

    Ovd__Outcome message = decide_message(&run->outcome, run->decoded.device);
    message.kernel_us = run->kernel_us;
    if (run->candidate)
        route_note_clean_call(run->candidate, run->request.client->peer.uid,
                              run->audit.kind != AUDIT_NONE);
    request_reply(&run->request, REPLY(OUTCOME, outcome, &message), -1);
    server_stay_awake(run->request.client->server);
    if (*run->outcome.denial)
        denylist_count_hit(&dispatcher->denylist, run->outcome.denial);
    activity_record(&monitor_of(run->request.client)->activity, &run->known->shape,
                    &(struct activity_usage){run->outcome.served_by, reason,
                                             run->candidate ? run->candidate->class_id : "",
                                             .calls = 1, .kernel_us = run->kernel_us});
    if (run->candidate)
        dispatcher->counters.overridden++;
    else if (strcmp(reason, REASON_POLICY) != 0 && strcmp(reason, REASON_UNSUPPORTED) != 0)
        dispatcher->counters.fallbacks++;
}

static void release(struct request *request)
{
    struct run *run = (struct run *)request;

    run->known->dispatcher->counters.errors += run->phase != RUN_REPLYING;
    free(run->preferences.only);
    decode_release(&run->decoded);
    known_call_release(run->known);
}

/* Denies the override if it is to blame. True if the call should run again. */
static bool override_failed(struct run *run, const struct job_result *result)
{
    bool refused = result->end == JOB_REFUSED;
    /* The policy did not ask for this audit, so the override gets another try without it. */
    bool only_audit_refused =
        refused && run->audit.kind == AUDIT_AUTO && result->report.finding == FINDING_NONE;

    /* A wrong answer depends on the data, so the variant's other classes are no safer. */
    if (run->audit.failure.reason)
        deny(run, DENY_VARIANT, &run->audit.failure);
    else if (result->failure.reason)
        deny(run, DENY_CLASS, &result->failure);
    else if (refused ? !only_audit_refused : run->interruptions++)
        fall_back(run, REASON_PENDING, result->error.message, "");
    return result->end != JOB_LOST;
}

static void deny(struct run *run, enum denylist_scope scope, const struct failure *failure)
{
    struct denial_target target = known_call_target(run->known, run->candidate->variant);
    char plan_hash[DIGEST_TEXT_BYTES];

    replan_hash(run->candidate->plan, plan_hash);
    target.live_plan_hash = plan_hash;

    struct denial_brief brief = denials_blame(run->known->dispatcher, &target, scope, failure);
    fall_back(run, brief.reason, brief.detail, brief.id);
}

static void fall_back(struct run *run, const char *reason, const char *detail, const char *denial)
{
    run->reference_only = true;
    decide_fall_back(&run->outcome, run->candidate ? run->candidate->override : NULL, reason,
                     detail, denial);
}

/* True if the call should run again. Otherwise run->failure is the error to reply with. */
static bool reference_failed(struct run *run, const struct job_result *result)
{
    if (result->end == JOB_REFUSED || result->end == JOB_LOST)
        return false;
    if (result->end == JOB_INTERRUPTED && ++run->interruptions < MAX_INTERRUPTIONS)
        return true;
    /* An earlier override may have left the executor damaged, so a new one gets a try. */
    if (result->end == JOB_FAILED && !result->failure.timeout && !run->reference_faulted) {
        run->reference_faulted = true;
        return true;
    }
    error_format(&run->failure, ERR_DEVICE, "the reference of %s failed: %s",
                 run->known->shape.op->name, result->error.message);
    executor_report_problem(run->executor, run->failure.message);
    return false;
}

static void fail_late(struct run *run)
{
    if (run->is_retry)
        error_format(&run->failure, ERR_TIMEOUT,
                     "the deadline passed before the request could run again after a failure, "
                     "which may have spoilt its outputs%s",
                     run->job.backup_bytes ? ", apart from those that it updates" : "");
    else
        error_format(&run->failure, ERR_TIMEOUT, REQUEST_TOO_LATE);
    fail(run, true);
}

/*
 * Fails the request with run->failure, after restoring the outputs that the call updates in place.
 * The restore happens even if the deadline has passed or the client has gone.
 */
static void fail(struct run *run, bool has_executor)
{
    bool can_restore = run->job.touched &&
                       run->job.backup_bytes <= run->executor->backup_memory.memory.size &&
                       run->failure.code != ERR_UNSETTLED;

    if (can_restore && has_executor && run->restore_tries++ < MAX_RESTORE_TRIES) {
        run->phase = RUN_RESTORING;
        executor_submit(run->executor, &run->job, true);
        return;
    }
    if (can_restore)
        restore_without_executor(run);
    request_fail(&run->request, &run->failure);
}

static void restore_without_executor(struct run *run)
{
    const struct shared_fd *buffers[OVD_MAX_OPERANDS] = {0};
    struct error err;

    for (int i = 0; i < OVD_MAX_OPERANDS; i++)
        buffers[i] = run->decoded.buffers[i] ? &run->decoded.buffers[i]->memory : NULL;
    if (restore_in_supervisor(&run->decoded.call, buffers, &run->executor->backup_memory.memory,
                              &err))
        error_format(&run->failure, run->failure.code,
                     "%s; the outputs that the call updates could not be put back: %s",
                     run->failure.message, err.message);
}
