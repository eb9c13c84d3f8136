#include "daemon/dispatch/decide.h"

#include "daemon/dispatch/denials.h"
#include "daemon/dispatch/policy_refusal.h"
#include "daemon/dispatch/trial_queue.h"
#include "proto/reason.h"

/* Past this many, a shape that is being compiled needs another request to start its trial. */
#define MAX_PURSUED 256

/* With no request's list to go by, it is as the requests that the entry is pursued for said. */
static bool is_unwanted(const struct attempt *attempt, const struct preferences *preferences)
{
    if (!preferences)
        return attempt->unwanted;
    for (size_t i = 0; i < preferences->unwanted_count; i++) {
        if (strcmp(preferences->unwanted[i], attempt_override(attempt)->name) == 0)
            return true;
    }
    return false;
}

static bool is_shut_out(const struct attempt *attempt, const struct preferences *preferences)
{
    return preferences && preferences->only &&
           strcmp(preferences->only, attempt_override(attempt)->name) != 0;
}

static bool is_shipped_but_slower(const struct attempt *attempt)
{
    const char *reason = attempt->objection.reason;

    return reason && strcmp(reason, REASON_SLOWER) == 0 && attempt_override(attempt)->shipped;
}

static const char *why_no_candidate(const struct entry *entry, const struct decision *decision)
{
    const struct registry *registry = dispatcher_registry(entry->dispatcher);
    bool of_op = false, usable = false;

    for (size_t i = 0; i < registry->count; i++) {
        const struct override *override = registry->overrides[i];

        of_op |= override->op == entry->shape.op;
        usable |= override->op == entry->shape.op &&
                  override->backend == entry->dispatcher->machine.backend;
    }
    if (decision->reference_only)
        return "the policy says `use: reference`";
    if (usable)
        return "the policy's `use` names no override of this op on this back end";
    return of_op ? "no override of this op is installed for this back end"
                 : "no override of this op is installed";
}

static void gather(struct entry *entry, uint64_t request_started_ns,
                   const struct preferences *preferences, struct decision *decision)
{
    const struct dispatcher *dispatcher = entry->dispatcher;
    const struct override *overrides[REGISTRY_MAX_OVERRIDES];

    denials_now(entry->dispatcher);
    decision->match = entry_match(entry);
    const struct policy_settings *settings = decision->match.settings;
    decision->reference_only = !settings->use_auto && settings->use_count == 0;
    decision->count = policy_candidates(settings, dispatcher_registry(dispatcher), entry->shape.op,
                                        dispatcher->machine.backend, overrides);
    decision->why_none = decision->count ? "" : why_no_candidate(entry, decision);
    for (size_t i = 0; i < decision->count; i++) {
        struct attempt *attempt = decision->attempts[i] = entry_attempt(entry, overrides[i]);
        struct candidate *candidate = &decision->candidates[i];

        *candidate = attempt_view(attempt, request_started_ns, &decision->details[i]);
        if (preferences && preferences->repeatable && is_shipped_but_slower(attempt))
            *candidate = (struct candidate){CANDIDATE_READY};
        if (is_shut_out(attempt, preferences)) {
            candidate->state = CANDIDATE_UNSUPPORTED;
            decision->details[i] = "the caller asked for another override alone";
        } else if (settings->use_auto && attempt->variant && candidate->state != CANDIDATE_DENIED &&
                   is_unwanted(attempt, preferences)) {
            candidate->state = CANDIDATE_UNWANTED;
            decision->details[i] = "the caller prefers its own kernel, and the policy does not "
                                   "name this one in `use`";
        } else if (preferences && preferences->holds_context && entry->device->is_exclusive &&
                   choose_is_unproven(candidate->state)) {
            candidate->state = CANDIDATE_BLOCKED;
            decision->details[i] = MACHINE_WHY_EXCLUSIVE;
        }
    }
    decision->choice = choose(decision->candidates, decision->count, decision->reference_only);
}

void decide(struct entry *entry, uint64_t request_started_ns, struct decision *decision)
{
    gather(entry, request_started_ns, &PREFERENCES_NONE, decision);
}

static void set_pursued(struct entry *entry, uint64_t since_ns)
{
    bool was = entry->pursued_since_ns != 0;

    entry->pursued_since_ns = since_ns;
    if (since_ns && !was) {
        entry_hold(entry);
        entry->dispatcher->pursued_count++;
        LIST_INSERT_HEAD(&entry->dispatcher->pursued, entry, pursued_link);
    } else if (!since_ns && was) {
        LIST_REMOVE(entry, pursued_link);
        entry->dispatcher->pursued_count--;
        entry_release(entry);
    }
}

static void advance(struct attempt *attempt, enum candidate_state state)
{
    struct entry *entry = attempt->entry;
    const struct policy_settings *settings = entry_match(entry).settings;
    struct compile_limits limits = {settings->compile_timeout_ms, settings->compile_memory_bytes};

    if (state == CANDIDATE_UNTRIED)
        proving_ask(attempt);
    if (state != CANDIDATE_NEW)
        return;
    variant_compile(attempt->variant, limits, entry);
    /* A GPU context takes about as long to make as a kernel does to compile. */
    if (entry->dispatcher->machine.backend == BACKEND_CUDA && !entry->device->is_exclusive &&
        !proving_proof(attempt))
        executor_warm(&entry->dispatcher->trial_executors[entry->device->index]);
}

/* True if the entry should be pursued, as more steps will follow. */
static bool take_step(struct entry *entry, uint64_t request_started_ns,
                      const struct preferences *preferences, struct decision *decision)
{
    gather(entry, request_started_ns, preferences, decision);

    struct choice choice = decision->choice;
    if (choice.prepare != CHOICE_NONE)
        attempt_prepare(decision->attempts[choice.prepare], true);
    if (choice.advance != CHOICE_NONE)
        advance(decision->attempts[choice.advance], decision->candidates[choice.advance].state);
    if (choice.prepare != CHOICE_NONE || choice.advance != CHOICE_NONE)
        gather(entry, request_started_ns, preferences, decision);
    for (int i = 0; i < (int)decision->count && i != decision->choice.serves; i++)
        objection_record(decision->attempts[i]);

    bool has_room = entry->pursued_since_ns || entry->dispatcher->pursued_count < MAX_PURSUED;
    return choice.prepare != CHOICE_NONE || (choice.advance != CHOICE_NONE && has_room);
}

void decide_and_start(struct entry *entry, uint64_t request_started_ns,
                      struct preferences preferences, struct decision *decision)
{
    bool more = take_step(entry, request_started_ns, &preferences, decision);

    /* The pursuit is of the best candidate, of which such a request says nothing. */
    if (preferences.only)
        return;
    if (more) {
        for (struct attempt *attempt = entry->attempts; attempt; attempt = attempt->next)
            attempt->unwanted = is_unwanted(attempt, &preferences) &&
                                (attempt->unwanted || !entry->pursued_since_ns);
        set_pursued(entry, request_started_ns);
    } else if (!preferences.unwanted_count) {
        /* Otherwise the entry may be pursued for a request that wants more than this one. */
        set_pursued(entry, 0);
    }
}

void decide_pursue(struct dispatcher *dispatcher)
{
    struct decision decision;

    for (struct entry *entry = LIST_FIRST(&dispatcher->pursued), *next; entry; entry = next) {
        next = LIST_NEXT(entry, pursued_link);
        if (!take_step(entry, entry->pursued_since_ns, NULL, &decision))
            set_pursued(entry, 0);
    }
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
                  attempt_override(decision->attempts[choice.serves])->name);
    if (choice.passed_over != CHOICE_NONE) {
        const struct attempt *attempt = decision->attempts[choice.passed_over];
        set_reason(outcome, attempt_override(attempt), choice.reason,
                   decision->details[choice.passed_over], attempt->denial);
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
