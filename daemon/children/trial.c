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

static void next_exam(struct trial *trial);

static struct call requested(const struct trial *trial)
{
    struct call call;

    call_from_problem(&call, trial->order.planner->override->op, trial->order.problem);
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
    planner_ask(trial->order.planner, &trial->question);
}

/* The size in hand cannot be run. Any exam but the first can be done without. */
static void pass_over(struct trial *trial)
{
    struct call call = requested(trial), smaller;
    int64_t last = resize_tokens(&trial->call);

    if (trial->record.size_count) {
        next_exam(trial);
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

/* The caller's could make any kernel look right, as an eps of infinity does. */
static bool take_usual_scalars(struct call *call)
{
    const struct op *op = call->op;
    bool changed = false;

    for (int i = 0; i < op->scalar_count; i++) {
        if (op_shape_fixes_scalar(op, i))
            continue;

        /* Where the class tells zero from the rest, the call must stay in its class. */
        double *value = &call->problem.scalars[i].value;
        bool classed = op_attr_index(op, op->scalars[i].name) >= 0;
        double usual = classed ? *value != 0 : op->scalars[i].fallback;

        changed |= *value != usual;
        *value = usual;
    }
    return changed;
}

static int64_t top_edge(const struct trial *trial)
{
    struct call call = requested(trial);
    struct shape shape = shape_of(&call);

    return shape_class(&shape).values[call.op->token_attr(shape.values)];
}

/* After the first size come the edges, and then every size again with the usual scalars. */
static bool take_step(struct trial *trial, size_t step)
{
    struct call call = requested(trial);
    int64_t top = top_edge(trial);

    if (step < EDGES)
        return resize_call(&call, step ? top : top / 2 + trial->inset, &trial->call) &&
               !has_run(&trial->record, resize_tokens(&trial->call));
    if (!resize_call(&call, trial->record.tokens[step - EDGES], &trial->call))
        trial->call = call;
    return take_usual_scalars(&trial->call);
}

static void next_exam(struct trial *trial)
{
    while (trial->steps < EDGES + trial->record.size_count) {
        /* A low edge that did not run moves up, as the code may take only multiples. */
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
    uint64_t spare_bytes = executor_trial_bytes(trial->order.executor);

    task->kind = TASK_EXAM;
    task->deadline_ns = CLOCK_NEVER;
    task->shared_fd = trial->order.code->id;
    text_copy(task->op, sizeof task->op, trial->call.op->name);
    task->terms = (struct check_terms){
        MIN(trial->order.memory_bytes, spare_bytes), (uint64_t)tokens,
        .gpu_bound = spare_bytes < trial->order.memory_bytes, .brief = tokens != first,
        .may_vary = trial->order.planner->override->nondeterministic};
    task->problem = trial->call.problem;
    task->plan = trial->plan;
    assignment->loans[assignment->loan_count++] = trial->order.code;
    /* The top edge has up to twice the work that the deadline was set for. */
    assignment->launch_timeout_ms = trial->order.launch_timeout_ms * (tokens > first ? 2 : 1);
}

static void on_examined(struct job *job, const struct job_result *result)
{
    struct trial *trial = CONTAINER_OF(job, struct trial, job);
    struct trial_record *record = &trial->record;
    struct failure trouble;

    if (result->end == JOB_DONE) {
        if (!record->size_count)
            record->timing = result->report.timing;
        if (trial->steps <= EDGES)
            record->tokens[record->size_count++] = resize_tokens(&trial->call);
        next_exam(trial);
    } else if (result->failure.reason) {
        fail(trial, &result->failure);
    } else if (result->report.no_room || result->failure.timeout) {
        failure_set(&trial->too_large, NULL, "its trial does not fit in %s: at its smallest %s",
                    result->failure.timeout ? "--reference-timeout" : "memory",
                    result->error.message);
        trial->too_large.lasting = true;
        pass_over(trial);
    } else if (result->end == JOB_INTERRUPTED && (result->gave_way || !trial->interrupted)) {
        trial->interrupted |= !result->gave_way;
        executor_submit(trial->order.executor, job, true);
    } else {
        failure_set(&trouble, NULL, "%s", result->error.message);
        trouble.lasting = result->error.code == ERR_UNSUPPORTED;
        fail(trial, &trouble);
    }
}

static bool same_variant(const struct trial *trial, const struct ovd_plan *plan)
{
    struct recipe a = pool_kernel_recipe(NULL, trial->question.target, trial->order.plan);
    struct recipe b = pool_kernel_recipe(NULL, trial->question.target, plan);

    return memcmp(a.defines, b.defines, sizeof a.defines) == 0 &&
           memcmp(a.kernels, b.kernels, sizeof a.kernels) == 0;
}

/* A size that needs other code has a trial of its own, when somebody asks for it. */
static void on_planned(struct question *question, const struct ovd_plan *plan,
                       const struct failure *failure)
{
    struct trial *trial = CONTAINER_OF(question, struct trial, question);

    if (!plan) {
        fail(trial, failure);
    } else if (*plan->declined || !same_variant(trial, plan)) {
        pass_over(trial);
    } else {
        trial->plan = *plan;
        executor_submit(trial->order.executor, &trial->job, false);
    }
}

void trial_start(struct trial *trial)
{
    *trial = (struct trial){
        trial->order,
        trial->finished,
        .question = {.target = &trial->order.executor->device->target, .answered = on_planned},
        .job = {.prepare = prepare, .finished = on_examined},
        .call = requested(trial),
        .plan = *trial->order.plan,
        .inset = 1,
    };
    executor_submit(trial->order.executor, &trial->job, false);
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

bool trial_too_unsteady(const struct override *override, const struct policy_settings *settings,
                        struct failure *failure)
{
    if (!override->nondeterministic || settings->allow_nondeterministic)
        return false;
    failure_set(failure, REASON_NONDETERMINISTIC,
                "its manifest says that its bits may vary, and allow_nondeterministic is off");
    return true;
}

bool trial_too_slow(const Ovd__Proof *proof, const struct policy_settings *settings,
                    struct failure *failure)
{
    if (!proof->slower || settings->allow_slower)
        return false;
    failure_set(failure, REASON_SLOWER,
                "it takes %.1f us where the reference takes %.1f us, and allow_slower is off",
                proof->kernel_us, proof->reference_us);
    return true;
}
