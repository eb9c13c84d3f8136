#include "daemon/dispatch/guard_decide.h"

#include "base/text.h"
#include "daemon/children/trial.h"
#include "daemon/dispatch/denials.h"
#include "daemon/dispatch/guard_backoffs.h"
#include "daemon/dispatch/guard_proofs.h"
#include "daemon/dispatch/guard_turns.h"
#include "daemon/policy/to_proto.h"
#include "proto/frame.h"
#include "proto/reason.h"

static void refuse(const struct guard_call *call, struct guard_decision *decision,
                   enum candidate_state state, const char *reason, const char *detail,
                   const char *denial)
{
    decision->state = state;
    text_copy_clean(decision->detail, sizeof decision->detail, detail);
    decide_fall_back(&decision->outcome, &call->override, reason, detail, denial);
}

static void decline(const struct guard_call *call, struct guard_decision *decision,
                    enum candidate_state state, const char *detail)
{
    refuse(call, decision, state, choose_reason(&(struct candidate_status){state}), detail, "");
}

void guard_decide_serve(const struct guard_call *call, struct guard_decision *decision)
{
    struct outcome *outcome = &decision->outcome;

    decision->state = CANDIDATE_READY;
    text_copy(outcome->served_by, sizeof outcome->served_by, call->override.name);
    *outcome->reason = *outcome->detail = *outcome->denial = '\0';
}

static void decide_proven(struct denylist *denylist, const struct guard_call *call, bool repeatable,
                          struct guard_decision *decision)
{
    if (repeatable ||
        !trial_refuses_slower(decision->proof, decision->match.settings, &decision->refusal)) {
        guard_decide_serve(call, decision);
        return;
    }
    refuse(call, decision, CANDIDATE_DENIED, REASON_SLOWER, decision->refusal.detail,
           denylist_has(denylist, call->class_id, REASON_SLOWER) ? call->class_id : "");
}

static void decide_unproven(const struct dispatcher *dispatcher, const struct guard_call *call,
                            uint64_t started_ns, struct guard_decision *decision)
{
    const struct backoff *backoff = guard_backoffs_find(dispatcher, call);

    decision->keeps_failing = backoff && backoff->count >= BACKOFF_LASTING_COUNT;
    if (decision->proof && decision->proof->n_ranges >= GUARD_PROOF_MAX_RANGES) {
        decline(call, decision, CANDIDATE_UNSUPPORTED,
                "its class has had too many trials that each proved few token counts");
    } else if (call->device->is_under_mps) {
        decline(call, decision, CANDIDATE_BLOCKED, MACHINE_WHY_MPS);
    } else if (call->device->is_exclusive) {
        decline(call, decision, CANDIDATE_BLOCKED, MACHINE_WHY_EXCLUSIVE);
    } else if (backoff && backoff_is_active(backoff, started_ns)) {
        decision->retry_ns = backoff->retry_ns;
        decline(call, decision, backoff_state(backoff), backoff->detail);
    } else if (guard_turns_of_class(dispatcher, call)) {
        decline(call, decision, CANDIDATE_ON_TRIAL, "it is on trial");
    } else {
        decline(call, decision, CANDIDATE_UNTRIED, "it has not had its trial yet");
    }
}

struct policy_match guard_decide_match(const struct dispatcher *dispatcher,
                                       const struct guard_call *call)
{
    struct origin origin = dispatcher_origin(dispatcher, call->device, call->user);

    return policy_match(live_policy_state(dispatcher->policy)->policy, &call->shape, &origin);
}

void guard_decide(struct dispatcher *dispatcher, const struct guard_call *call,
                  struct guard_question question, struct guard_decision *decision)
{
    struct origin origin = dispatcher_origin(dispatcher, call->device, call->user);
    struct denial_target target = guard_call_target(dispatcher, call);
    struct denylist *denylist = denials_now(dispatcher);
    struct outcome *outcome = &decision->outcome;
    struct denial_brief brief;

    *decision = (struct guard_decision){
        .match = question.suppose ? *question.suppose : guard_decide_match(dispatcher, call),
        .proof = *call->variant ? guard_proofs_get(dispatcher, call) : NULL,
    };
    decision->range = guard_proofs_range(decision->proof, call);
    text_copy(outcome->rule, sizeof outcome->rule,
              decision->match.rule ? decision->match.rule : "");
    if (!policy_allows_guard(decision->match.settings, call->shape.op)) {
        refuse(call, decision, CANDIDATE_UNSUPPORTED, REASON_POLICY,
               policy_is_reference_only(decision->match.settings)
                   ? "the policy says `use: reference`"
                   : "the policy's `use` does not name this guard",
               "");
    } else if (denylist_find_ban(denylist, &call->override, &call->shape,
                                 question.suppose ? NULL : &origin, &brief) ||
               (*call->variant && denylist_find(denylist, &target, &brief))) {
        decision->expires = brief.expires;
        refuse(call, decision, CANDIDATE_DENIED, brief.reason, brief.detail, brief.id);
    } else if (decision->range) {
        decide_proven(denylist, call, question.repeatable, decision);
    } else {
        decide_unproven(dispatcher, call, question.started_ns, decision);
    }
}

void guard_decide_release(struct guard_decision *decision)
{
    frame_free(decision->proof);
}

struct route_subject guard_decide_subject(struct dispatcher *dispatcher,
                                          const struct guard_call *call)
{
    return (struct route_subject){&dispatcher->faults, call->user,   call->class_id,
                                  call->variant,       call->device, &call->shape};
}

struct route guard_decide_route(struct dispatcher *dispatcher, const struct guard_call *call,
                                const struct guard_decision *decision)
{
    struct route_subject subject = guard_decide_subject(dispatcher, call);

    if (decision->state != CANDIDATE_READY)
        return (struct route){ROUTE_DECLINED, "declined"};
    return route_of_subject(&subject, decision->match.settings->run == RUN_ISOLATED
                                          ? "the policy says `run: isolated`"
                                          : NULL);
}

/* The default `trial_memory` is too small for a guard, whose tensors cannot share pages. */
struct policy_settings guard_decide_fit(struct policy_match match)
{
    struct policy_settings settings = *match.settings;

    if (!settings.has_trial_memory)
        settings.trial_memory_bytes = 0;
    return settings;
}

Ovd__Settings guard_decide_settings(const struct guard_decision *decision)
{
    struct policy_settings settings = guard_decide_fit(decision->match);

    return to_proto_settings(&settings);
}
