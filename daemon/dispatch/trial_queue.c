#include "daemon/dispatch/trial_queue.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "base/log.h"
#include "daemon/dispatch/denials.h"
#include "proto/frame.h"

/* A postponed trial is forgotten if no request has wanted it this long after its retry time. */
#define FORGET_NS (60000 * NS_PER_MS)

/* There is at most one for each variant, model of device and shape class. */
struct queued_trial {
    struct trial trial; /* first, so that the trial's callback can cast it back */
    TAILQ_ENTRY(queued_trial) link;
    char id[STORE_ID_BYTES];
    enum { TRIAL_POSTPONED, TRIAL_QUEUED, TRIAL_RUNNING } state;
    struct call_candidate *candidate; /* its known call is held; NULL while postponed */
    uint64_t started_ns, policy_serial;
    struct backoff backoff;
    uint64_t backoff_bytes; /* calls of the class with smaller tensors than this do not back off */
    char problem[OVERRIDE_NAME_BYTES + SHAPE_TEXT_BYTES + FAILURE_DETAIL_BYTES + 16];
};

static Ovd__Proof *stored_proof(struct call_candidate *candidate)
{
    struct dispatcher *dispatcher = candidate->known->dispatcher;
    char class[SHAPE_TEXT_BYTES];
    struct call call;

    if (candidate->proof_serial == dispatcher->proof_serial + 1)
        return candidate->proof;
    candidate->proof_serial = dispatcher->proof_serial + 1;
    frame_free(candidate->proof);
    candidate->proof = store_get(dispatcher->proofs, candidate->class_id);
    /* Ids are short. If two classes share one, neither may serve on the other's proof. */
    if (candidate->proof && (strcmp(candidate->proof->variant, candidate->variant->hash) != 0 ||
                             strcmp(candidate->proof->shape_class,
                                    class_text_format(&candidate->known->shape, class)) != 0)) {
        frame_free(candidate->proof);
        candidate->proof = NULL;
    }
    call_from_problem(&call, candidate->known->shape.op, &candidate->known->problem);
    candidate->is_covered =
        candidate->proof && proof_coverage_has(candidate->proof->coverage, &call);
    return candidate->proof;
}

Ovd__Proof *trial_queue_proof(struct call_candidate *candidate)
{
    Ovd__Proof *proof = stored_proof(candidate);

    return proof && candidate->is_covered ? proof : NULL;
}

static struct queued_trial *find(const struct call_candidate *candidate)
{
    struct queued_trial *queued;

    TAILQ_FOREACH (queued, &candidate->known->dispatcher->trial_queue, link) {
        if (strcmp(queued->id, candidate->class_id) == 0)
            break;
    }
    return queued;
}

/* A new policy ends a backoff, because it may allow the memory that the trial lacked. */
static bool is_stale(const struct dispatcher *dispatcher, const struct queued_trial *queued)
{
    return queued->state == TRIAL_POSTPONED &&
           (!queued->backoff.count ||
            queued->policy_serial != live_policy_state(dispatcher->policy)->serial ||
            clock_now_ns() > queued->backoff.retry_ns + FORGET_NS);
}

enum candidate_state trial_queue_state(struct call_candidate *candidate,
                                       uint64_t request_started_ns, const char **detail)
{
    *detail = "";
    if (trial_queue_proof(candidate))
        return CANDIDATE_READY;

    const struct queued_trial *queued = find(candidate);
    if (queued && queued->state != TRIAL_POSTPONED) {
        *detail = "it is on trial";
        return CANDIDATE_ON_TRIAL;
    }
    if (queued && !is_stale(candidate->known->dispatcher, queued) &&
        call_total_bytes(&candidate->known->problem) >= queued->backoff_bytes &&
        backoff_is_active(&queued->backoff, request_started_ns)) {
        *detail = queued->backoff.detail;
        return backoff_state(&queued->backoff);
    }
    *detail = "it has not had its trial yet";
    return CANDIDATE_UNTRIED;
}

void trial_queue_add(struct call_candidate *candidate)
{
    struct dispatcher *dispatcher = candidate->known->dispatcher;
    struct queued_trial *queued = find(candidate);

    if (dispatcher->on_trial - dispatcher->guard_turns.class_count == TRIAL_QUEUE_MAX_TRIALS)
        return;
    if (queued)
        TAILQ_REMOVE(&dispatcher->trial_queue, queued, link);
    else
        queued = alloc_zeroed(1, sizeof *queued);
    TAILQ_INSERT_TAIL(&dispatcher->trial_queue, queued, link);
    memcpy(queued->id, candidate->class_id, sizeof queued->id);
    queued->state = TRIAL_QUEUED;
    queued->candidate = candidate;
    known_call_hold(candidate->known);
    dispatcher->on_trial++;
    dispatcher_wake(dispatcher);
}

/* With a `failure`, the trial is postponed. With NULL, the next advance frees it. */
static void leave_queue(struct queued_trial *queued, const struct failure *failure)
{
    struct known_call *known = queued->candidate->known;

    if (failure)
        backoff_record(&queued->backoff, failure);
    else
        queued->backoff = (struct backoff){0};
    queued->backoff_bytes = queued->trial.record.too_large ? call_total_bytes(&known->problem) : 0;
    queued->state = TRIAL_POSTPONED;
    queued->candidate = NULL;
    known->dispatcher->on_trial--;
    dispatcher_wake(known->dispatcher);
    known_call_release(known);
}

static void keep_proof(struct queued_trial *queued)
{
    struct call_candidate *candidate = queued->candidate;
    struct known_call *known = candidate->known;
    const Ovd__Proof *earlier = stored_proof(candidate);
    char class[SHAPE_TEXT_BYTES];

    proof_coverage_merge(&queued->trial.record.coverage, earlier ? earlier->coverage : NULL);

    Ovd__Proof proof = trial_proof(&queued->trial.record);
    /* A later trial only adds coverage, so that an odd call cannot change the verdict on speed. */
    if (earlier && earlier->coverage) {
        proof = *earlier;
        proof.coverage = &queued->trial.record.coverage.message;
    }
    proof.id = queued->id;
    proof.override = (char *)candidate->override->name;
    proof.variant = candidate->variant->hash;
    proof.code_hash = (char *)candidate->override->code_hash;
    proof.device_model = (char *)known->device->model;
    proof.shape_class = class_text_format(&known->shape, class);
    proof.trial_memory_bytes = queued->trial.params.memory_bytes;
    proof.created = time(NULL);
    proof.release = OVD_VERSION;
    store_put(known->dispatcher->proofs, proof.id, &proof.base, true);
    known->dispatcher->proof_serial++;
    log_info("%s is proven for %s, in %" PRIu64 " ms", proof.override, class,
             (clock_now_ns() - queued->started_ns) / NS_PER_MS);
}

static void on_finished(struct trial *trial, const struct failure *failure)
{
    struct queued_trial *queued = (struct queued_trial *)trial;
    struct call_candidate *candidate = queued->candidate;
    struct known_call *known = candidate->known;
    struct denial_target target = known_call_target(known, candidate->variant);
    char class[SHAPE_TEXT_BYTES];

    if (!failure) {
        keep_proof(queued);
    } else if (failure->reason) {
        denials_blame(known->dispatcher, &target, DENY_CLASS, failure);
    } else {
        snprintf(queued->problem, sizeof queued->problem, "%s is pending for %s: %s",
                 target.override->name, class_text_format(&known->shape, class), failure->detail);
        log_warn("%s", queued->problem);
    }
    leave_queue(queued, failure && !failure->reason ? failure : NULL);
}

static void start(struct dispatcher *dispatcher, struct queued_trial *queued)
{
    struct call_candidate *candidate = queued->candidate;
    struct known_call *known = candidate->known;
    const struct policy_settings *settings = known_call_match(known).settings;

    queued->state = TRIAL_RUNNING;
    queued->started_ns = clock_now_ns();
    queued->policy_serial = live_policy_state(dispatcher->policy)->serial;
    queued->trial.params = (struct trial_params){&dispatcher->trial_executors[known->device->index],
                                                 &candidate->planner->process,
                                                 &candidate->variant->code,
                                                 &known->problem,
                                                 candidate->plan,
                                                 settings->trial_memory_bytes,
                                                 settings->launch_timeout_ms};
    queued->trial.finished = on_finished;
    dispatcher->counters.trials++;
    dispatcher->guard_went_last[known->device->index] = false;
    trial_start(&queued->trial);
}

void trial_queue_advance(struct dispatcher *dispatcher, bool busy[MACHINE_MAX_DEVICES],
                         bool (*is_wanted)(const struct call_candidate *candidate))
{
    for (struct queued_trial *queued = TAILQ_FIRST(&dispatcher->trial_queue), *next; queued;
         queued = next) {
        next = TAILQ_NEXT(queued, link);
        if (is_stale(dispatcher, queued)) {
            TAILQ_REMOVE(&dispatcher->trial_queue, queued, link);
            free(queued);
        } else if (queued->state != TRIAL_POSTPONED) {
            /* A running trial is ahead in the queue of any that waits for the same device. */
            bool *device_busy = &busy[queued->candidate->known->device->index];
            if (queued->state == TRIAL_QUEUED && !*device_busy) {
                if (is_wanted(queued->candidate))
                    start(dispatcher, queued);
                else
                    leave_queue(queued, NULL);
            }
            *device_busy |= queued->state == TRIAL_RUNNING;
        }
    }
}

bool trial_queue_claims(const struct dispatcher *dispatcher, const struct device *device)
{
    const struct queued_trial *queued;

    TAILQ_FOREACH (queued, &dispatcher->trial_queue, link) {
        if (queued->state != TRIAL_POSTPONED && queued->candidate->known->device == device)
            return queued->state == TRIAL_RUNNING || dispatcher->guard_went_last[device->index];
    }
    return false;
}

void trial_queue_list_problems(const struct dispatcher *dispatcher,
                               void (*add)(void *context, const char *problem), void *context)
{
    const struct queued_trial *queued;

    TAILQ_FOREACH (queued, &dispatcher->trial_queue, link) {
        if (queued->backoff.count && !is_stale(dispatcher, queued))
            add(context, queued->problem);
    }
}
