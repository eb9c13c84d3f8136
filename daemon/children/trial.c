#include "daemon/children/trial.h"

#include <inttypes.h>
#include <sys/param.h>

#include "base/array.h"
#include "base/clock.h"
#include "base/text.h"
#include "daemon/children/compiler_pool.h"
#include "kernels/contract/resize.h"
#include "proto/reason.h"

#define EDGES (TRIAL_MAX_SIZES - 1)

static void next_size(struct trial *trial);

static struct call requested(const struct trial *trial)
{
    struct call call;

    call_from_problem(&call, trial->params.planner->override->op, trial->params.problem);
    return call;
}

static void fail(struct trial *trial, const struct failure *cause)
{
    struct shape shape = shape_of(&trial->call);
    int attr = shape.op->token_attr(shape.values);
    struct failure failure;

    failure_set(&failure, cause->reason, "%s at %s=%" PRId64 ": %s",
                cause->reason ? "on trial" : "its trial cannot be held", shape.op->attrs[attr].name,
                shape.values[attr], cause->detail);
    failure.timeout = cause->timeout;
    failure.lasting = cause->lasting;
    failure.evidence = cause->evidence;
    trial->finished(trial, &failure);
}

static void ask_planner(struct trial *trial)
{
    trial->question.problem = &trial->call.problem;
    planner_ask(trial->params.planner, &trial->question);
}

/*
 * Skips the current size, which cannot be run. If no size has passed yet, the trial cannot do
 * without one, so this halves the token count instead.
 */
static void skip_size(struct trial *trial)
{
    struct call call = requested(trial), smaller;
    int64_t last = resize_tokens(&trial->call);

    if (trial->record.size_count) {
        next_size(trial);
        return;
    }
    for (int64_t tokens = last / 2; tokens > 0; tokens /= 2) {
        if (resize_call(&call, tokens, &smaller) && resize_tokens(&smaller) < last) {
            trial->call = smaller;
            trial->record.shrunk = true;
            ask_planner(trial);
            return;
        }
    }
    trial->finished(trial, &trial->too_large);
}

static bool has_run(const struct trial_record *record, int64_t tokens)
{
    for (size_t i = 0; i < record->size_count; i++) {
        if (record->tokens[i] == tokens)
            return true;
    }
    return false;
}

/*
 * Replaces the call's scalars with the op's defaults, and returns whether any changed. A client's
 * own scalars could make any kernel look right, as an eps of infinity does.
 */
static bool use_default_scalars(struct call *call)
{
    const struct op *op = call->op;
    bool changed = false;

    for (int i = 0; i < op->scalar_count; i++) {
        if (op_shape_fixes_scalar(op, i))
            continue;

        /* If the class depends on whether this scalar is zero, keep the call in its class. */
        double *value = &call->problem.scalars[i].value;
        bool classed = op_attr_index(op, op->scalars[i].name) >= 0;
        double usual = classed ? *value != 0 : op->scalars[i].fallback;

        changed |= *value != usual;
        *value = usual;
    }
    return changed;
}

/* The largest token count in the requested call's class. */
static int64_t top_edge(const struct trial *trial)
{
    struct call call = requested(trial);
    struct shape shape = shape_of(&call);

    return shape_class(&shape).values[call.op->token_attr(shape.values)];
}

/*
 * Sets trial->call for a step. Step 0 is the class's low edge and step 1 its top edge. Later steps
 * repeat each size that passed, with default scalars. False if the step has nothing new to run.
 */
static bool take_step(struct trial *trial, size_t step)
{
    struct call call = requested(trial);
    int64_t top = top_edge(trial);

    if (step < EDGES)
        return resize_call(&call, step ? top : top / 2 + trial->inset, &trial->call) &&
               !has_run(&trial->record, resize_tokens(&trial->call));
    if (!resize_call(&call, trial->record.tokens[step - EDGES], &trial->call))
        trial->call = call;
    return use_default_scalars(&trial->call);
}

static void next_size(struct trial *trial)
{
    while (trial->steps < EDGES + trial->record.size_count) {
        /* If the low edge did not run, try a higher one: the kernel may take only multiples. */
        if (trial->steps == 1 && trial->record.size_count == 1 &&
            top_edge(trial) / 2 + 2 * trial->inset < trial->record.tokens[0]) {
            trial->inset *= 2;
            trial->steps = 0;
        }
        if (take_step(trial, trial->steps++)) {
            ask_planner(trial);
            return;
        }
    }
    trial->finished(trial, NULL);
}

static void prepare(struct job *job, struct assignment *assignment)
{
    struct trial *trial = CONTAINER_OF(job, struct trial, job);
    struct task *task = &assignment->task;
    int64_t tokens = resize_tokens(&trial->call);
    int64_t first = trial->record.size_count ? trial->record.tokens[0] : tokens;
    uint64_t spare_bytes = executor_trial_bytes(trial->params.executor);

    task->kind = TASK_TRIAL;
    task->deadline_ns = CLOCK_NEVER;
    task->shared_fd = trial->params.code->id;
    text_copy(task->op, sizeof task->op, trial->call.op->name);
    task->check_options = (struct check_options){
        MIN(trial->params.memory_bytes, spare_bytes), (uint64_t)tokens,
        .gpu_bound = spare_bytes < trial->params.memory_bytes, .brief = tokens != first,
        .may_vary = trial->params.planner->override->nondeterministic};
    task->problem = trial->call.problem;
    task->plan = trial->plan;
    assignment->shared_fds[assignment->shared_fd_count++] = trial->params.code;
    /* The top edge has up to twice the work that the timeout was chosen for. */
    assignment->launch_timeout_ms = trial->params.launch_timeout_ms * (tokens > first ? 2 : 1);
}

static void on_checked(struct job *job, const struct job_result *result)
{
    struct trial *trial = CONTAINER_OF(job, struct trial, job);
    struct trial_record *record = &trial->record;
    struct failure failure;

    if (result->end == JOB_DONE) {
        if (!record->size_count)
            record->timing = result->report.timing;
        if (trial->steps <= EDGES)
            record->tokens[record->size_count++] = resize_tokens(&trial->call);
        next_size(trial);
    } else if (result->failure.reason) {
        fail(trial, &result->failure);
    } else if (result->report.no_room || result->failure.timeout) {
        failure_set(&trial->too_large, NULL, "its trial does not fit in %s: at its smallest %s",
                    result->failure.timeout ? "--reference-timeout" : "memory",
                    result->error.message);
        trial->too_large.lasting = true;
        skip_size(trial);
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

/* A size that needs another variant is skipped. It gets its own trial when a client calls it. */
static void on_planned(struct plan_query *question, const struct ovd_plan *plan,
                       const struct failure *failure)
{
    struct trial *trial = CONTAINER_OF(question, struct trial, question);

    if (!plan) {
        fail(trial, failure);
    } else if (*plan->declined || !same_variant(trial, plan)) {
        skip_size(trial);
    } else {
        trial->plan = *plan;
        executor_submit(trial->params.executor, &trial->job, false);
    }
}

void trial_start(struct trial *trial)
{
    *trial = (struct trial){
        .params = trial->params,
        .finished = trial->finished,
        .question = {.target = &trial->params.executor->device->target, .answered = on_planned},
        .job = {.prepare = prepare, .finished = on_checked},
        .call = requested(trial),
        .plan = *trial->params.plan,
        .inset = 1,
    };
    executor_submit(trial->params.executor, &trial->job, false);
}

Ovd__Proof trial_proof(struct trial_record *record)
{
    Ovd__Proof proof = OVD__PROOF__INIT;

    proof.n_tokens = record->size_count;
    proof.tokens = record->tokens;
    proof.shrunk = record->shrunk;
    proof.kernel_us = record->timing.kernel_us;
    proof.reference_us = record->timing.reference_us;
    proof.bytes = record->timing.bytes;
    proof.slower = record->timing.slower && !record->shrunk;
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
