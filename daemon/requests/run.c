/* A request to run an op: deciding, executing, falling back, and telling the client. */
#include <stdlib.h>

#include "base/alloc.h"
#include "base/log.h"
#include "base/units.h"
#include "daemon/children/executor/backup_size.h"
#include "daemon/children/executor/restore.h"
#include "daemon/dispatch/decide.h"
#include "daemon/dispatch/decode.h"
#include "daemon/dispatch/denials.h"
#include "daemon/dispatch/replan.h"
#include "daemon/requests/wait_deadline.h"
#include "proto/reason.h"

/* Executors that may die under one request with no override to blame. */
#define MAX_MISHAPS 4

#define MAX_RESTORE_TRIES 2

/* A run that has failed for good is RUN_RESTORING while it puts back the outputs that it updates.
 */
enum run_phase { RUN_DECIDING, RUN_EXECUTING, RUN_RESTORING, RUN_TELLING };

struct run {
    struct request request;
    struct job job;
    enum run_phase phase;
    struct decoded_run decoded;
    struct entry *entry;
    struct executor *executor;
    struct preferences preferences;
    bool wait, gpu_clock;
    bool reference_only;     /* the outcome is final, and the reference serves */
    struct attempt *attempt; /* what the executor has; NULL for the reference */
    bool audited;
    int mishaps;
    bool reference_faulted;
    bool is_retry;
    int restore_tries;
    struct error failure; /* what to reply once the outputs are back */
    struct outcome outcome;
    double kernel_us;
};

static void tell(struct run *run)
{
    struct dispatcher *dispatcher = run->entry->dispatcher;
    const char *reason = run->outcome.reason;

    if (*run->outcome.denial && request_awaits_store(&run->request))
        return;

    Ovd__Outcome message = decide_message(&run->outcome, run->decoded.device);
    message.kernel_us = run->kernel_us;
    request_reply(&run->request, REPLY(OUTCOME, outcome, &message), -1);
    daemon_stay_awake(run->request.client->daemon);
    if (*run->outcome.denial)
        denylist_count_hit(&dispatcher->denylist, run->outcome.denial);
    activity_record(&run->request.client->daemon->activity, &run->entry->shape,
                    &(struct usage){run->outcome.served_by, reason,
                                    run->attempt ? run->attempt->class_id : "", .calls = 1,
                                    .kernel_us = run->kernel_us});
    if (run->attempt)
        dispatcher->counters.overridden++;
    else if (strcmp(reason, REASON_POLICY) != 0 && strcmp(reason, REASON_UNSUPPORTED) != 0)
        dispatcher->counters.fallbacks++;
}

/* Decides afresh: the override may have been denied while the request was in the queue. */
static void choose_code(struct run *run, struct assignment *assignment)
{
    struct decision decision;

    decide_and_start(run->entry, run->request.started_ns, run->preferences, &decision);
    decide_outcome(&decision, &run->outcome);
    if (decision.choice.serves == CHOICE_NONE)
        return;

    const struct policy_settings *settings = decision.match.settings;
    run->attempt = decision.attempts[decision.choice.serves];
    assignment->launch_timeout_ms = settings->launch_timeout_ms;
    assignment->task.plan = *run->attempt->plan;
    assignment->task.shared_fd = run->attempt->variant->code.id;
    assignment->loans[assignment->loan_count++] = &run->attempt->variant->code;
    if (settings->audit_ppm && randombytes_uniform(UNITS_WHOLE_PPM) < settings->audit_ppm) {
        assignment->task.kind = TASK_AUDIT;
        assignment->task.terms.memory_bytes = settings->trial_memory_bytes;
        run->audited = true;
    }
}

static void prepare(struct job *job, struct assignment *assignment)
{
    struct run *run = CONTAINER_OF(job, struct run, job);
    const struct call *call = &run->decoded.call;
    struct task *task = &assignment->task;

    task->kind = run->phase == RUN_RESTORING ? TASK_RESTORE : TASK_RUN;
    task->deadline_ns = run->request.deadline_ns;
    text_copy(task->op, sizeof task->op, call->op->name);
    task->problem = call->problem;
    task->gpu_clock = run->gpu_clock;
    client_introduce(run->request.client, run->executor);
    assignment->loans[assignment->loan_count++] = &run->request.client->socket;
    for (int i = 0; i < OVD_MAX_OPERANDS; i++) {
        struct buffer *buffer = run->decoded.buffers[i];
        if (buffer) {
            task->places[i] = (struct place){buffer->memory.id, call->places[i].offset};
            assignment->loans[assignment->loan_count++] = &buffer->memory;
        }
    }
    run->attempt = NULL;
    if (task->kind == TASK_RUN && !run->reference_only)
        choose_code(run, assignment);
    daemon_stay_awake(run->request.client->daemon);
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

/*
 * Ends the run with run->failure, once the outputs that it updates are as the caller gave them.
 * Neither the deadline nor the client's going stops that.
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

/* The client is cut off at shutdown, so it could not learn that a running call had succeeded. */
static void watch_job(struct run *run)
{
    if (run->job.state == JOB_QUEUED && request_is_abandoned(&run->request)) {
        executor_cancel(run->executor, &run->job);
        fail_late(run);
    } else if (run->job.state == JOB_QUEUED) {
        request_wait(&run->request, CLOCK_NEVER);
    } else if (run->job.state == JOB_RUNNING && run->job.backup_bytes &&
               run->request.client->daemon->stopping) {
        executor_interrupt(run->executor, "the daemon is shutting down");
    }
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

static void fall_back(struct run *run, const char *reason, const char *detail, const char *denial)
{
    run->reference_only = true;
    decide_fall_back(&run->outcome, run->attempt ? attempt_override(run->attempt) : NULL, reason,
                     detail, denial);
}

/* Each of these two says whether to run the request again. */
static bool override_failed(struct run *run, const struct job_result *result)
{
    struct entry *entry = run->entry;

    if (result->failure.reason) {
        struct suspect suspect = entry_suspect(entry, run->attempt->variant);
        char plan_hash[DIGEST_TEXT_BYTES];

        replan_hash(run->attempt->plan, plan_hash);
        suspect.live_plan = plan_hash;
        struct verdict verdict =
            denials_blame(entry->dispatcher, &suspect, DENY_CLASS, &result->failure);
        fall_back(run, verdict.reason, verdict.detail, verdict.id);
    } else if (result->end == JOB_REFUSED || run->mishaps++) {
        fall_back(run, REASON_PENDING, result->error.message, "");
    }
    return result->end != JOB_LOST;
}

static bool reference_failed(struct run *run, const struct job_result *result, struct error *err)
{
    if (result->end == JOB_REFUSED || result->end == JOB_LOST)
        return false;
    if (result->end == JOB_INTERRUPTED && ++run->mishaps < MAX_MISHAPS)
        return true;
    /* An earlier override may have left the executor damaged, so a new one gets a try. */
    if (result->end == JOB_FAILED && !result->failure.timeout && !run->reference_faulted) {
        run->reference_faulted = true;
        return true;
    }
    error_format(err, ERR_DEVICE, "the reference of %s failed: %s", run->entry->shape.op->name,
                 result->error.message);
    executor_report_problem(run->executor, err->message);
    return false;
}

static void count_audit(struct run *run, const struct job_result *result)
{
    struct counters *counters = &run->entry->dispatcher->counters;
    bool mismatch = result->report.finding != FINDING_NONE;

    run->audited = false;
    counters->audits += mismatch || result->end == JOB_DONE;
    counters->audit_mismatches += mismatch;
    counters->audits_skipped += !mismatch && result->end == JOB_REFUSED;
    if (mismatch && !result->failure.reason)
        log_warn("%s: %s", attempt_override(run->attempt)->name, result->error.message);
}

static void finished(struct job *job, const struct job_result *result)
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
    if (run->audited)
        count_audit(run, result);
    if (result->end == JOB_DONE) {
        run->phase = RUN_TELLING;
        run->kernel_us = result->kernel_us;
        tell(run);
        return;
    }

    run->failure = result->error;

    bool again =
        run->attempt ? override_failed(run, result) : reference_failed(run, result, &run->failure);
    run->attempt = NULL;
    if (again)
        submit(run, true);
    else if (run->failure.code == ERR_TIMEOUT)
        fail_late(run);
    else
        fail(run, result->end != JOB_LOST);
}

/* Until when the request should wait for something better to serve it. 0 if it should not. */
static uint64_t wait_until_ns(struct run *run)
{
    struct decision decision;

    decide_and_start(run->entry, run->request.started_ns, run->preferences, &decision);
    return patience_of(&run->request, &decision, run->wait, 0).until_ns;
}

static void wait_or_submit(struct run *run)
{
    uint64_t until_ns =
        run->reference_only || request_is_abandoned(&run->request) ? 0 : wait_until_ns(run);

    if (clock_now_ns() < until_ns)
        request_wait(&run->request, until_ns);
    else
        submit(run, false);
}

static void resume(struct request *request)
{
    struct run *run = (struct run *)request;

    if (run->phase == RUN_DECIDING)
        wait_or_submit(run);
    else if (run->phase == RUN_EXECUTING)
        watch_job(run);
    else if (run->phase == RUN_TELLING)
        tell(run);
}

static void release(struct request *request)
{
    struct run *run = (struct run *)request;

    run->entry->dispatcher->counters.errors += run->phase != RUN_TELLING;
    free(run->preferences.only);
    decode_release(&run->decoded);
    entry_release(run->entry);
}

int run_begin(struct incoming *in, struct error *err)
{
    static const struct request_kind KIND = {sizeof(struct run), resume, release};
    struct dispatcher *dispatcher = &in->client->daemon->dispatcher;
    const Ovd__Run *message = in->message->run;
    struct decoded_run decoded;
    int rc = decode_run(in->client, message, &decoded, err);

    dispatcher->counters.requests++;
    dispatcher->counters.errors += rc != 0;
    if (rc)
        return rc;

    struct run *run = request_new(in, &KIND);
    run->job = (struct job){.owner = in->client,
                            .prepare = prepare,
                            .finished = finished,
                            .backup_bytes = backup_bytes(decoded.call.op, &decoded.call.problem)};
    run->request.delays_shutdown = run->job.backup_bytes != 0;
    run->decoded = decoded;
    run->entry = entry_get(dispatcher, &decoded.call, decoded.device, in->client->peer.uid);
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
