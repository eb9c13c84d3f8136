#include "daemon/dispatch/policy_refusal.h"

#include "daemon/dispatch/denials.h"
#include "daemon/dispatch/trial_queue.h"
#include "daemon/registry/binary.h"
#include "proto/reason.h"

static enum denylist_scope scope_of(const struct failure *refusal)
{
    return strcmp(refusal->reason, REASON_SLOWER) == 0 ? DENY_CLASS : DENY_VARIANT;
}

bool policy_refusal_find(struct call_candidate *candidate)
{
    struct known_call *known = candidate->known;
    const struct policy_settings *settings = known_call_match(known).settings;
    const struct variant *variant = candidate->variant;
    const struct override *override = variant->recipe.override;
    const Ovd__Proof *proof = trial_queue_proof(candidate);
    struct failure *refusal = &candidate->refusal;

    /* Not stored, because a `nondeterministic` denial must mean that a trial saw results differ. */
    if (trial_refuses_nondeterministic(override, settings, refusal))
        return true;
    if (!binary_refuses(override, known->device->target.sm, settings->allow_ptx, refusal) &&
        !footprint_exceeds(&variant->footprint, settings->max_local_bytes, refusal) &&
        !(proof && trial_refuses_slower(proof, settings, refusal)))
        return false;

    struct denial_target target = known_call_target(known, variant);
    denylist_id(&target, scope_of(refusal), candidate->denial);
    if (!denylist_has(&known->dispatcher->denylist, candidate->denial, refusal->reason))
        *candidate->denial = '\0';
    return true;
}

void policy_refusal_record(struct call_candidate *candidate)
{
    const struct failure *refusal = &candidate->refusal;

    if (!refusal->reason || *candidate->denial ||
        strcmp(refusal->reason, REASON_NONDETERMINISTIC) == 0)
        return;

    struct denial_target target = known_call_target(candidate->known, candidate->variant);
    struct denial_brief brief =
        denials_blame(candidate->known->dispatcher, &target, scope_of(refusal), refusal);
    memcpy(candidate->denial, brief.id, sizeof candidate->denial);
}
