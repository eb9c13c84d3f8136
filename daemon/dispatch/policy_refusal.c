#include "daemon/dispatch/policy_refusal.h"

#include "daemon/dispatch/denials.h"
#include "daemon/dispatch/trial_queue.h"
#include "daemon/registry/binary.h"
#include "proto/reason.h"

static enum denylist_scope scope_of(const struct failure *refusal)
{
    bool is_of_the_code = strcmp(refusal->reason, REASON_LOCAL_MEMORY) == 0 ||
                          strcmp(refusal->reason, REASON_NO_NATIVE_CODE) == 0;

    return is_of_the_code ? DENY_VARIANT : DENY_CLASS;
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
        !signature_refuses(variant->footprint.signatures, candidate->plan, override->op, refusal) &&
        !footprint_exceeds(&variant->footprint, settings->max_local_bytes, refusal) &&
        !(proof && trial_refuses_slower(proof, settings, refusal)))
        return false;
    footprint_blame_printf(&variant->footprint, refusal);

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
