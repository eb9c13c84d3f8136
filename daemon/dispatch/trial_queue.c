#include "daemon/dispatch/trial_queue.h"
#include "daemon/dispatch/denials.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "base/log.h"
#include "daemon/dispatch/decide.h"
#include "proto/frame.h"

/* A trial that is put off is forgotten if no request has come for it this long after it was due. */
#define FORGET_NS (60000 * NS_PER_MS)

/* One for each variant, model of device and class. */
struct proving {
    struct trial trial; /* first, so that a trial leads back to its proving */
    TAILQ_ENTRY(proving) link;
    char id[DENIAL_ID_BYTES];
    enum { PROVING_PUT_OFF, PROVING_QUEUED, PROVING_RUNNING } state;
    struct attempt *attempt; /* whose entry it holds, unless it is put off */
    uint64_t started_ns, policy_serial;
    struct setback setback;
    char problem[OVERRIDE_NAME_BYTES + SHAPE_TEXT_BYTES + FAILURE_DETAIL_BYTES + 16];
};

static Ovd__Proof *stored_proof(struct attempt *attempt)
{
    struct dispatcher *dispatcher = attempt->entry->dispatcher;
    char class[SHAPE_TEXT_BYTES];

    if (attempt->proof_serial == dispatcher->proof_serial + 1)
        return attempt->proof;
    attempt->proof_serial = dispatcher->proof_serial + 1;
    frame_free(attempt->proof);
    attempt->proof = store_get(dispatcher->proofs, attempt->class_id);
    /* Ids are short. One that two classes share must not let either serve on the other's proof. */
    if (attempt->proof && (strcmp(attempt->proof->variant, attempt->variant->hash) != 0 ||
                           strcmp(attempt->proof->shape_class,
                                  denial_id_class(&attempt->entry->shape, class)) != 0)) {
        frame_free(attempt->proof);
        attempt->proof = NULL;
    }
    return attempt->proof;
}

Ovd__Proof *proving_proof(struct attempt *attempt)
{
    Ovd__Proof *proof = stored_proof(attempt);
    uint64_t allowed_bytes = entry_match(attempt->entry).settings->trial_memory_bytes;

    return proof && proof->shrunk && proof->trial_memory_bytes < allowed_bytes ? NULL : proof;
}

void proving_forget(struct dispatcher *dispatcher, const char *id)
{
    store_remove(dispatcher->proofs, id, true);
    dispatcher->proof_serial++;
}

static struct proving *find(const struct attempt *attempt)
{
    struct proving *proving;

    TAILQ_FOREACH (proving, &attempt->entry->dispatcher->provings, link) {
        if (strcmp(proving->id, attempt->class_id) == 0)
            break;
    }
    return proving;
}

/* A new policy may give it the memory that it lacked. */
static bool is_stale(const struct dispatcher *dispatcher, const struct proving *proving)
{
    return proving->state == PROVING_PUT_OFF &&
           (!proving->setback.count ||
            proving->policy_serial != live_policy_state(dispatcher->policy)->serial ||
            clock_now_ns() > proving->setback.retry_ns + FORGET_NS);
}

enum candidate_state proving_state(struct attempt *attempt, uint64_t request_started_ns,
                                   const char **detail)
{
    *detail = "";
    if (proving_proof(attempt))
        return CANDIDATE_READY;

    const struct proving *proving = find(attempt);
    if (proving && proving->state != PROVING_PUT_OFF) {
        *detail = "it is on trial";
        return CANDIDATE_ON_TRIAL;
    }
    if (proving && !is_stale(attempt->entry->dispatcher, proving) &&
        setback_holds(&proving->setback, request_started_ns)) {
        *detail = proving->setback.detail;
        return setback_state(&proving->setback);
    }
    *detail = "it has not had its trial yet";
    return CANDIDATE_UNTRIED;
}

void proving_ask(struct attempt *attempt)
{
    struct dispatcher *dispatcher = attempt->entry->dispatcher;
    struct proving *proving = find(attempt);

    if (dispatcher->on_trial == PROVING_MAX_QUEUED)
        return;
    if (proving)
        TAILQ_REMOVE(&dispatcher->provings, proving, link);
    else
        proving = alloc_zeroed(1, sizeof *proving);
    TAILQ_INSERT_TAIL(&dispatcher->provings, proving, link);
    memcpy(proving->id, attempt->class_id, sizeof proving->id);
    proving->state = PROVING_QUEUED;
    proving->attempt = attempt;
    entry_hold(attempt->entry);
    dispatcher->on_trial++;
    dispatcher_wake(dispatcher);
}

/* Without a setback it is stale at once. */
static void leave_queue(struct proving *proving, const struct failure *setback)
{
    struct entry *entry = proving->attempt->entry;

    if (setback)
        setback_record(&proving->setback, setback);
    else
        proving->setback = (struct setback){0};
    proving->state = PROVING_PUT_OFF;
    proving->attempt = NULL;
    entry->dispatcher->on_trial--;
    dispatcher_wake(entry->dispatcher);
    entry_release(entry);
}

static void keep_proof(struct proving *proving)
{
    const struct attempt *attempt = proving->attempt;
    struct entry *entry = attempt->entry;
    Ovd__Proof proof = trial_proof(&proving->trial.record);
    char class[SHAPE_TEXT_BYTES];

    proof.id = proving->id;
    proof.override = (char *)attempt_override(attempt)->name;
    proof.variant = attempt->variant->hash;
    proof.code_hash = (char *)attempt_override(attempt)->code_hash;
    proof.device_model = (char *)entry->device->model;
    proof.shape_class = denial_id_class(&entry->shape, class);
    proof.trial_memory_bytes = proving->trial.order.memory_bytes;
    proof.created = time(NULL);
    proof.release = OVD_VERSION;
    store_put(entry->dispatcher->proofs, proof.id, &proof.base, true);
    entry->dispatcher->proof_serial++;
    log_info("%s is proven for %s, in %" PRIu64 " ms", proof.override, class,
             (clock_now_ns() - proving->started_ns) / NS_PER_MS);
}

static void on_finished(struct trial *trial, const struct failure *failure)
{
    struct proving *proving = (struct proving *)trial;
    struct attempt *attempt = proving->attempt;
    struct entry *entry = attempt->entry;
    struct suspect suspect = entry_suspect(entry, attempt->variant);
    char class[SHAPE_TEXT_BYTES];

    if (!failure) {
        keep_proof(proving);
    } else if (failure->reason) {
        denials_blame(entry->dispatcher, &suspect, DENY_CLASS, failure);
    } else {
        snprintf(proving->problem, sizeof proving->problem, "%s is pending for %s: %s",
                 suspect.override->name, denial_id_class(&entry->shape, class), failure->detail);
        log_warn("%s", proving->problem);
    }
    leave_queue(proving, failure && !failure->reason ? failure : NULL);
}

/* While it waited, the override may have been denied, replaced, or taken out of the policy. */
static bool is_wanted(const struct proving *proving)
{
    struct decision decision;

    decide(proving->attempt->entry, clock_now_ns(), &decision);
    for (size_t i = 0; i < decision.count; i++) {
        if (decision.attempts[i] == proving->attempt)
            return decision.candidates[i].state == CANDIDATE_ON_TRIAL;
    }
    return false;
}

static void start(struct dispatcher *dispatcher, struct proving *proving)
{
    struct attempt *attempt = proving->attempt;
    struct entry *entry = attempt->entry;
    const struct policy_settings *settings = entry_match(entry).settings;

    proving->state = PROVING_RUNNING;
    proving->started_ns = clock_now_ns();
    proving->policy_serial = live_policy_state(dispatcher->policy)->serial;
    proving->trial.order = (struct trial_order){&dispatcher->trial_executors[entry->device->index],
                                                &attempt->planning->planner,
                                                &attempt->variant->code,
                                                &entry->problem,
                                                attempt->plan,
                                                settings->trial_memory_bytes,
                                                settings->launch_timeout_ms};
    proving->trial.finished = on_finished;
    dispatcher->counters.trials++;
    trial_start(&proving->trial);
}

void proving_advance(struct dispatcher *dispatcher)
{
    bool busy[MACHINE_MAX_DEVICES] = {0};

    for (struct proving *proving = TAILQ_FIRST(&dispatcher->provings), *next; proving;
         proving = next) {
        next = TAILQ_NEXT(proving, link);
        if (is_stale(dispatcher, proving)) {
            TAILQ_REMOVE(&dispatcher->provings, proving, link);
            free(proving);
        } else if (proving->state != PROVING_PUT_OFF) {
            /* One that is running is ahead of any that waits for the same device. */
            bool *device_busy = &busy[proving->attempt->entry->device->index];
            if (proving->state == PROVING_QUEUED && !*device_busy) {
                if (is_wanted(proving))
                    start(dispatcher, proving);
                else
                    leave_queue(proving, NULL);
            }
            *device_busy |= proving->state == PROVING_RUNNING;
        }
    }
}

void proving_list_problems(const struct dispatcher *dispatcher,
                           void (*add)(void *context, const char *problem), void *context)
{
    const struct proving *proving;

    TAILQ_FOREACH (proving, &dispatcher->provings, link) {
        if (proving->setback.count && !is_stale(dispatcher, proving))
            add(context, proving->problem);
    }
}
