#include "daemon/dispatch/decide.h"

#include "daemon/dispatch/denials.h"
#include "daemon/dispatch/policy_refusal.h"
#include "daemon/dispatch/prepare.h"
#include "daemon/dispatch/trial_queue.h"
#include "proto/reason.h"

/*
 * The most calls whose work goes on in the background. Past this, a call's kernel is still
 * compiled, but its trial waits for another request.
 */
#define MAX_IN_PROGRESS 256

/*
 * `preferences` is NULL in a background step. Then use the saved flag, which is true only if every
 * request behind this work listed the override as unwanted.
 */
static bool is_unwanted(const struct call_candidate *candidate,
                        const struct preferences *preferences)
{
    if (!preferences)
        return candidate->unwanted;
    for (size_t i = 0; i < preferences->unwanted_count; i++) {
        if (strcmp(preferences->unwanted[i], candidate->override->name) == 0)
            return true;
    }
    return false;
}

static bool is_shipped_but_slower(const struct call_candidate *candidate)
{
    const char *reason = candidate->refusal.reason;

    return reason && strcmp(reason, REASON_SLOWER) == 0 && candidate->override->shipped;
}

static const char *why_no_candidate(const struct known_call *known, const struct decision *decision)
{
    const struct registry *registry = dispatcher_registry(known->dispatcher);
    bool of_op = false, usable = false;

    for (size_t i = 0; i < registry->count; i++) {
        const struct override *override = registry->overrides[i];

        of_op |= override->op == known->shape.op;
        usable |= override->op == known->shape.op &&
                  override->backend == known->dispatcher->machine.backend;
    }
    if (decision->reference_only)
        return "the policy says `use: reference`";
    if (usable)
        return "the policy's `use` names no override of this op on this back end";
    return of_op ? "no override of this op is installed for this back end"
                 : "no override of this op is installed";
}

/* A request's preferences can overrule a candidate's own status. */
static void gather(struct known_call *known, uint64_t request_started_ns,
                   const struct preferences *preferences, struct decision *decision)
{
    const struct dispatcher *dispatcher = known->dispatcher;
    const struct override *overrides[REGISTRY_MAX_OVERRIDES];

    denials_now(known->dispatcher);
    decision->match = known_call_match(known);
    const struct policy_settings *settings = decision->match.settings;
    decision->reference_only = policy_is_reference_only(settings);
    decision->count = policy_candidates(settings, dispatcher_registry(dispatcher), known->shape.op,
                                        dispatcher->machine.backend, overrides);
    decision->why_none = decision->count ? "" : why_no_candidate(known, decision);
    for (size_t i = 0; i < decision->count; i++) {
        struct call_candidate *candidate = decision->candidates[i] =
            known_call_candidate(known, overrides[i]);
        struct candidate_status *status = &decision->statuses[i];

        *status = call_candidate_status(candidate, request_started_ns, &decision->details[i]);
        if (preferences && preferences->repeatable && is_shipped_but_slower(candidate))
            *status = (struct candidate_status){CANDIDATE_READY};
        if (preferences && preferences->only &&
            strcmp(preferences->only, overrides[i]->name) != 0) {
            status->state = CANDIDATE_UNSUPPORTED;
            decision->details[i] = "the caller asked for another override alone";
        } else if (settings->use_auto && candidate->variant && status->state != CANDIDATE_DENIED &&
                   is_unwanted(candidate, preferences)) {
            status->state = CANDIDATE_UNWANTED;
            decision->details[i] = "the caller prefers its own kernel, and the policy does not "
                                   "name this one in `use`";
        } else if (preferences && preferences->holds_context && known->device->is_exclusive &&
                   choose_is_unproven(status->state)) {
            status->state = CANDIDATE_BLOCKED;
            decision->details[i] = MACHINE_WHY_EXCLUSIVE;
        }
    }
    decision->choice = choose(decision->statuses, decision->count, decision->reference_only);
}

void decide(struct known_call *known, uint64_t request_started_ns, struct decision *decision)
{
    gather(known, request_started_ns, &PREFERENCES_NONE, decision);
}

/* The list keeps a hold on each call in it. A `since_ns` of 0 takes the call off. */
static void set_in_progress(struct known_call *known, uint64_t since_ns)
{
    bool was = known->in_progress_since_ns != 0;

    known->in_progress_since_ns = since_ns;
    if (since_ns && !was) {
        known_call_hold(known);
        known->dispatcher->in_progress_count++;
        LIST_INSERT_HEAD(&known->dispatcher->in_progress, known, in_progress_link);
    } else if (!since_ns && was) {
        LIST_REMOVE(known, in_progress_link);
        known->dispatcher->in_progress_count--;
        known_call_release(known);
    }
}

static void compile_or_try(struct call_candidate *candidate, enum candidate_state state)
{
    struct known_call *known = candidate->known;

    if (state == CANDIDATE_UNTRIED)
        trial_queue_add(candidate);
    if (state != CANDIDATE_NEW)
        return;
    prepare_kernel(candidate);
    /* Start the trial process too: making its GPU context takes about as long as the compile. */
    if (known->dispatcher->machine.backend == BACKEND_CUDA && !known->device->is_exclusive &&
        !trial_queue_proof(candidate))
        executor_warm(&known->dispatcher->trial_executors[known->device->index]);
}

/* Decides, and starts the next step. True if more will follow, so the call is in progress. */
static bool take_step(struct known_call *known, uint64_t request_started_ns,
                      const struct preferences *preferences, struct decision *decision)
{
    gather(known, request_started_ns, preferences, decision);

    struct choice choice = decision->choice;
    if (choice.prepare != CHOICE_NONE)
        call_candidate_prepare(decision->candidates[choice.prepare], true);
    if (choice.advance != CHOICE_NONE)
        compile_or_try(decision->candidates[choice.advance],
                       decision->statuses[choice.advance].state);
    if (choice.prepare != CHOICE_NONE || choice.advance != CHOICE_NONE)
        gather(known, request_started_ns, preferences, decision);
    for (int i = 0; i < (int)decision->count && i != decision->choice.serves; i++)
        policy_refusal_record(decision->candidates[i]);

    bool has_room =
        known->in_progress_since_ns || known->dispatcher->in_progress_count < MAX_IN_PROGRESS;
    return choice.prepare != CHOICE_NONE || (choice.advance != CHOICE_NONE && has_room);
}

void decide_and_start(struct known_call *known, uint64_t request_started_ns,
                      struct preferences preferences, struct decision *decision)
{
    bool more = take_step(known, request_started_ns, &preferences, decision);

    /* Background work is for the best candidate, and this request did not ask about that. */
    if (preferences.only)
        return;
    if (more) {
        for (struct call_candidate *candidate = known->candidates; candidate;
             candidate = candidate->next)
            candidate->unwanted = is_unwanted(candidate, &preferences) &&
                                  (candidate->unwanted || !known->in_progress_since_ns);
        set_in_progress(known, request_started_ns);
    } else if (!preferences.unwanted_count) {
        /* With unwanted overrides, the work may be for another request that does want them. */
        set_in_progress(known, 0);
    }
}

void decide_advance(struct dispatcher *dispatcher)
{
    struct decision decision;

    for (struct known_call *known = LIST_FIRST(&dispatcher->in_progress), *next; known;
         known = next) {
        next = LIST_NEXT(known, in_progress_link);
        if (!take_step(known, known->in_progress_since_ns, NULL, &decision))
            set_in_progress(known, 0);
    }
}

bool decide_wants_trial(const struct call_candidate *candidate)
{
    struct decision decision;

    decide(candidate->known, clock_now_ns(), &decision);
    for (size_t i = 0; i < decision.count; i++) {
        if (decision.candidates[i] == candidate)
            return decision.statuses[i].state == CANDIDATE_ON_TRIAL;
    }
    return false;
}

static void set_reason(struct outcome *outcome, const struct override *override, const char *reason,
                       const char *detail, const char *denial)
{
    text_copy(outcome->reason, sizeof outcome->reason, reason);
    text_copy(outcome->denial, sizeof outcome->denial, denial);
    snprintf(outcome->detail, sizeof outcome->detail, "%s%s%s", override ? override->name : "",
             override && *detail ? ": " : "", detail);
    text_sanitize(outcome->detail, false);
}

void decide_fall_back(struct outcome *outcome, const struct override *override, const char *reason,
                      const char *detail, const char *denial)
{
    text_copy(outcome->served_by, sizeof outcome->served_by, "reference");
    set_reason(outcome, override, reason, detail, denial);
}

void decide_outcome(const struct decision *decision, struct outcome *outcome)
{
    struct choice choice = decision->choice;

    *outcome = (struct outcome){.served_by = "reference"};
    text_copy(outcome->rule, sizeof outcome->rule,
              decision->match.rule ? decision->match.rule : "");
    if (choice.serves != CHOICE_NONE)
        text_copy(outcome->served_by, sizeof outcome->served_by,
                  decision->candidates[choice.serves]->override->name);
    if (choice.passed_over != CHOICE_NONE) {
        const struct call_candidate *candidate = decision->candidates[choice.passed_over];
        set_reason(outcome, candidate->override, choice.reason,
                   decision->details[choice.passed_over], candidate->denial);
    } else if (choice.reason) {
        set_reason(outcome, NULL, choice.reason, decision->why_none, "");
    }
}

Ovd__Outcome decide_message(struct outcome *outcome, const struct device *device)
{
    Ovd__Outcome message = OVD__OUTCOME__INIT;

    message.served_by = outcome->served_by;
    message.reason = outcome->reason;
    message.detail = outcome->detail;
    message.rule = outcome->rule;
    message.denial = outcome->denial;
    message.device = (char *)device->name;
    return message;
}
