#include "daemon/dispatch/policy_refusal.h"
#include "daemon/dispatch/denials.h"

#include "daemon/dispatch/trial_queue.h"
#include "daemon/registry/binary.h"
#include "proto/reason.h"

static enum denylist_scope scope_of(const struct failure *objection)
{
    return strcmp(objection->reason, REASON_SLOWER) == 0 ? DENY_CLASS : DENY_VARIANT;
}

bool objection_find(struct attempt *attempt)
{
    struct entry *entry = attempt->entry;
    const struct policy_settings *settings = entry_match(entry).settings;
    const struct variant *variant = attempt->variant;
    const struct override *override = variant->recipe.override;
    const Ovd__Proof *proof = proving_proof(attempt);
    struct failure *objection = &attempt->objection;

    /* It has no record: a stored denial with this reason means that a trial caught it out. */
    if (trial_too_unsteady(override, settings, objection))
        return true;
    if (!binary_refuses(override, entry->device->target.sm, settings->allow_ptx, objection) &&
        !footprint_exceeds(&variant->footprint, settings->max_local_bytes, objection) &&
        !(proof && trial_too_slow(proof, settings, objection)))
        return false;

    struct suspect suspect = entry_suspect(entry, variant);
    denylist_id(&suspect, scope_of(objection), attempt->denial);
    if (!denylist_has(&entry->dispatcher->denylist, attempt->denial, objection->reason))
        *attempt->denial = '\0';
    return true;
}

void objection_record(struct attempt *attempt)
{
    const struct failure *objection = &attempt->objection;

    if (!objection->reason || *attempt->denial ||
        strcmp(objection->reason, REASON_NONDETERMINISTIC) == 0)
        return;

    struct suspect suspect = entry_suspect(attempt->entry, attempt->variant);
    struct verdict verdict =
        denials_blame(attempt->entry->dispatcher, &suspect, scope_of(objection), objection);
    memcpy(attempt->denial, verdict.id, sizeof attempt->denial);
}
