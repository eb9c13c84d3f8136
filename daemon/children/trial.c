#include "daemon/children/trial.h"

#include <inttypes.h>
#include <sys/param.h>

#include "base/array.h"
#include "base/clock.h"
#include "base/text.h"
#include "daemon/children/compiler_pool.h"
#include "kernels/check/random.h"
#include "kernels/contract/resize.h"
#include "kernels/contract/shape.h"
#include "proto/reason.h"

/* Values of trial.suspect besides an operand's index. */
enum { NO_BUFFER = -1, WORKSPACE = OVD_MAX_OPERANDS };

static void fail(struct trial *trial, const struct failure *cause)
{
    const struct trial_case *failed = &trial->cases.current;
    struct shape shape = shape_of(&failed->call);
    int attr = shape.op->token_attr(shape.values);
    char with[FAILURE_DETAIL_BYTES] = "";
    struct failure failure;

    if (failed->options.round && cause->reason && strcmp(cause->reason, REASON_PLANNER_FAULT) != 0)
        text_append_item(with, sizeof with, filler_round_name(failed->options.round));
    if (*failed->note)
        text_append_item(with, sizeof with, failed->note);
    failure_set(&failure, cause->reason, "%s at %s=%" PRId64 ": %s%s%s",
                cause->reason ? "on trial" : "its trial cannot be held", shape.op->attrs[attr].name,
                shape.values[attr], cause->detail, *with ? "; with " : "", with);
    failure.timeout = cause->timeout;
    failure.lasting = cause->lasting;
    failure.evidence = cause->evidence;
    trial->finished(trial, &failure);
}

static void pass(struct trial *trial)
{
    const struct trial_cases *cases = &trial->cases;
    struct trial_record *record = &trial->record;

    record->tokens[record->size_count++] = cases->counts[0];
    if (cases->least_tokens != cases->counts[0])
        record->tokens[record->size_count++] = cases->least_tokens;
    if (cases->most_tokens != cases->counts[0])
        record->tokens[record->size_count++] = cases->most_tokens;
    record->token_counts = (uint32_t)cases->count_count;
    trial->finished(trial, NULL);
}

static void next_case(struct trial *trial)
{
    if (trial->params.timing_only || !trial_cases_next(&trial->cases)) {
        pass(trial);
        return;
    }
    trial->question.problem = &trial->cases.current.call.problem;
    planner_ask(trial->params.planner, &trial->question);
}

static void prepare(struct job *job, struct assignment *assignment)
{
    struct trial *trial = CONTAINER_OF(job, struct trial, job);
    const struct trial_case *current = &trial->cases.current;
    struct task *task = &assignment->task;
    struct check_options *options = &task->check_options;
    uint64_t spare_bytes = executor_trial_bytes(trial->params.executor);

    task->kind = TASK_TRIAL;
    task->deadline_ns = CLOCK_NEVER;
    task->shared_fd = trial->params.code->id;
    text_copy(task->op, sizeof task->op, current->call.op->name);
    *options = current->options;
    options->memory_bytes = MIN(trial->params.memory_bytes, spare_bytes);
    options->gpu_bound = spare_bytes < trial->params.memory_bytes;
    options->seed = (uint64_t)trial->cases.counts[0] + (random_bits(trial->params.seed, 0) >> 32);
    options->may_vary = trial->params.planner->override->nondeterministic;
    if (trial->fault.reason)
        options->guarded_buffers = trial->suspect == NO_BUFFER ? ~0U : ~(1U << trial->suspect);
    task->problem = current->call.problem;
    task->plan = trial->plan;
    assignment->shared_fds[assignment->shared_fd_count++] = trial->params.code;
    /* Other sizes and layouts may have up to twice the work that the timeout was chosen for. */
    assignment->launch_timeout_ms =
        trial->params.launch_timeout_ms * (current->is_required ? 1 : 2);
}

/* Reports a fault that comes only while the suspect lies against unmapped memory. */
static void fail_out_of_bounds(struct trial *trial, const struct failure *fault)
{
    const struct trial_case *failed = &trial->cases.current;
    struct failure failure;

    failure_set(&failure, fault->reason, "it reaches %s of %s, into unmapped memory: %s",
                failed->options.placement == PLACED_AT_END ? "past the end" : "before the start",
                trial->suspect == WORKSPACE ? "its workspace"
                                            : failed->call.op->operands[trial->suspect].name,
                fault->detail);
    failure.evidence = fault->evidence;
    fail(trial, &failure);
}

static void on_failed(struct trial *trial, const struct failure *failure)
{
    bool is_fault = strcmp(failure->reason, REASON_LAUNCH_FAULT) == 0;

    if (is_fault && !trial->fault.reason &&
        trial->cases.current.options.placement != PLACED_BETWEEN_GUARDS) {
        failure_set(&trial->fault, failure->reason, "%s", failure->detail);
        trial->suspect = NO_BUFFER;
        executor_submit(trial->params.executor, &trial->job, true);
    } else if (is_fault && trial->fault.reason && trial->suspect != NO_BUFFER) {
        fail_out_of_bounds(trial, failure);
    } else {
        fail(trial, failure);
    }
}

/* Moves on to the next buffer that the case has. False after the last. */
static bool next_suspect(struct trial *trial)
{
    const struct ovd_operand *operands = trial->cases.current.call.problem.operands;

    while (++trial->suspect < WORKSPACE) {
        if (operands[trial->suspect].dtype)
            return true;
    }
    return trial->suspect == WORKSPACE && trial->plan.workspace_bytes;
}

static void on_passed(struct trial *trial, const struct check_timing *timing)
{
    const struct trial_case *passed = &trial->cases.current;

    if (passed->options.timed)
        trial->record.timing = *timing;
    trial->record.cases++;
    proof_coverage_add(&trial->record.coverage, &passed->call);
    trial_cases_passed(&trial->cases, timing->kernel_us);
    next_case(trial);
}

/* Other sizes are skipped, and the proof does not cover those that are larger. */
static void on_too_large(struct trial *trial, const struct job_result *result)
{
    struct failure failure;

    if (!trial->cases.current.is_required) {
        trial_cases_too_large(&trial->cases, result->failure.timeout);
        next_case(trial);
        return;
    }
    failure_set(&failure, NULL, "its trial does not fit in %s: %s",
                result->failure.timeout ? "--reference-timeout" : "memory", result->error.message);
    failure.lasting = trial->record.too_large = true;
    trial->finished(trial, &failure);
}

static void on_checked(struct job *job, const struct job_result *result)
{
    struct trial *trial = CONTAINER_OF(job, struct trial, job);
    struct failure failure;

    if (result->failure.reason) {
        on_failed(trial, &result->failure);
    } else if (trial->fault.reason) {
        if (result->end == JOB_DONE && next_suspect(trial))
            executor_submit(trial->params.executor, job, true);
        else
            fail(trial, &trial->fault);
    } else if (result->end == JOB_DONE) {
        on_passed(trial, &result->report.timing);
    } else if (result->report.no_room || result->failure.timeout) {
        on_too_large(trial, result);
    } else if (result->end == JOB_INTERRUPTED && (result->gave_way || !trial->interrupted)) {
        trial->interrupted |= !result->gave_way;
        executor_submit(trial->params.executor, job, true);
    } else {
        failure_set(&failure, NULL, "%s", result->error.message);
        failure.lasting = result->error.code == ERR_UNSUPPORTED;
        fail(trial, &failure);
    }
}

static bool same_variant(const struct trial *trial, const struct ovd_plan *plan)
{
    struct compile_recipe a =
        compile_recipe_for_plan(NULL, trial->question.target, trial->params.plan);
    struct compile_recipe b = compile_recipe_for_plan(NULL, trial->question.target, plan);

    return memcmp(a.defines, b.defines, sizeof a.defines) == 0 &&
           memcmp(a.kernels, b.kernels, sizeof a.kernels) == 0;
}

/* A case that needs another variant is skipped. It gets its own trial when a client calls it. */
static void on_planned(struct plan_query *question, const struct ovd_plan *plan,
                       const struct failure *failure)
{
    struct trial *trial = CONTAINER_OF(question, struct trial, question);
    struct failure refusal;

    if (!plan) {
        fail(trial, failure);
    } else if (*plan->declined || !same_variant(trial, plan)) {
        next_case(trial);
    } else if (signature_refuses(trial->footprint.signatures, plan,
                                 trial->params.planner->override->op, &refusal)) {
        fail(trial, &refusal);
    } else {
        trial->plan = *plan;
        executor_submit(trial->params.executor, &trial->job, false);
    }
}

void trial_start(struct trial *trial)
{
    struct call requested;

    *trial = (struct trial){
        .params = trial->params,
        .finished = trial->finished,
        .question = {.target = &trial->params.executor->device->target, .answered = on_planned},
        .job = {.prepare = prepare, .finished = on_checked},
        .plan = *trial->params.plan,
    };
    footprint_read(trial->params.code->fd, &trial->footprint);
    call_from_problem(&requested, trial->params.planner->override->op, trial->params.problem);
    trial_cases_start(&trial->cases, &requested, trial->params.executor->settings.backend);
    executor_submit(trial->params.executor, &trial->job, false);
}

Ovd__Proof trial_proof(struct trial_record *record)
{
    Ovd__Proof proof = OVD__PROOF__INIT;

    proof.n_tokens = record->size_count;
    proof.tokens = record->tokens;
    proof.cases = record->cases;
    proof.token_counts = record->token_counts;
    proof.coverage = proof_coverage_message(&record->coverage);
    proof.kernel_us = record->timing.kernel_us;
    proof.reference_us = record->timing.reference_us;
    proof.bytes = record->timing.bytes;
    proof.slower = record->timing.slower;
    return proof;
}

bool trial_refuses_nondeterministic(const struct override *override,
                                    const struct policy_settings *settings, struct failure *failure)
{
    if (!override->nondeterministic || settings->allow_nondeterministic)
        return false;
    failure_set(failure, REASON_NONDETERMINISTIC,
                "its manifest says that its bits may vary, and allow_nondeterministic is off");
    return true;
}

bool trial_refuses_slower(const Ovd__Proof *proof, const struct policy_settings *settings,
                          struct failure *failure)
{
    if (!proof->slower || settings->allow_slower)
        return false;
    failure_set(failure, REASON_SLOWER,
                "it takes %.1f us where the reference takes %.1f us, and allow_slower is off",
                proof->kernel_us, proof->reference_us);
    return true;
}
