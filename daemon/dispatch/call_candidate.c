#include "daemon/dispatch/call_candidate.h"
#include "daemon/dispatch/denials.h"

#include "base/alloc.h"
#include "daemon/dispatch/policy_refusal.h"
#include "daemon/dispatch/replan.h"
#include "daemon/dispatch/trial_queue.h"

const struct override *attempt_override(const struct attempt *attempt)
{
    return attempt->planning->planner.override;
}

static bool is_of_this_plan(void *context, const Ovd__Denial *denial)
{
    struct attempt *attempt = context;
    const struct entry *entry = attempt->entry;
    const struct variant *variant = NULL;
    enum replan_result result =
        replan(entry->dispatcher, attempt_override(attempt), entry->device, denial, true, &variant);

    attempt->replanning = result == REPLAN_ASKED;
    return result == REPLAN_SAME ? variant == attempt->variant : result != REPLAN_CHANGED;
}

static bool kernel_is_denied(struct attempt *attempt, struct denylist *denylist)
{
    struct suspect suspect = entry_suspect(attempt->entry, attempt->variant);

    return denylist_find(denylist, &suspect, &attempt->verdict) ||
           denylist_find_by_code(denylist, &suspect, is_of_this_plan, attempt, &attempt->verdict);
}

bool attempt_is_denied(struct attempt *attempt)
{
    struct entry *entry = attempt->entry;
    struct denylist *denylist = &entry->dispatcher->denylist;

    if (entry->supposed || attempt->replanning || attempt->checked_serial != denylist->serial + 1) {
        struct origin origin = dispatcher_origin(entry->dispatcher, entry->device, entry->user);
        struct suspect planner = entry_suspect(entry, attempt->planning->code);

        attempt->checked_serial = entry->supposed ? 0 : denylist->serial + 1;
        attempt->replanning = false;
        attempt->denied = denylist_find_ban(denylist, attempt_override(attempt), &entry->shape,
                                            entry->supposed ? NULL : &origin, &attempt->verdict) ||
                          denylist_find(denylist, &planner, &attempt->verdict) ||
                          (attempt->variant && kernel_is_denied(attempt, denylist));
    }
    return attempt->denied;
}

static enum candidate_state state_of(struct attempt *attempt, uint64_t started_ns,
                                     const char **detail)
{
    const struct variant *code = attempt->plan ? attempt->variant : attempt->planning->code;

    if (!code) {
        *detail = attempt->plan->declined;
        return CANDIDATE_UNSUPPORTED;
    }

    const struct setback *setback =
        code->state == VARIANT_READY ? &attempt->setback : &code->setback;
    if (setback_holds(setback, started_ns)) {
        *detail = setback->detail;
        return setback_state(setback);
    }
    if (!attempt->plan || code->state < VARIANT_ABSENT) {
        *detail = attempt->plan ? "its code is being loaded" : "its planner has not answered yet";
        return CANDIDATE_PREPARING;
    }
    if (code->state == VARIANT_READY)
        return proving_state(attempt, started_ns, detail);
    *detail =
        code->state == VARIANT_ABSENT ? "it has not been compiled yet" : "it is being compiled";
    return code->state == VARIANT_ABSENT ? CANDIDATE_NEW : CANDIDATE_COMPILING;
}

static void note_use(struct variant *code, uint64_t time_ns)
{
    if (code && code->used_ns < time_ns)
        code->used_ns = time_ns;
}

struct candidate attempt_view(struct attempt *attempt, uint64_t request_started_ns,
                              const char **detail)
{
    note_use(attempt->planning->code, request_started_ns);
    note_use(attempt->variant, request_started_ns);
    attempt->objection.reason = NULL;
    *attempt->denial = '\0';
    if (attempt_is_denied(attempt)) {
        if (attempt->replanning) {
            *detail = "its planner has not yet said whether a denial's plan has changed";
            return (struct candidate){CANDIDATE_PREPARING};
        }
        memcpy(attempt->denial, attempt->verdict.id, sizeof attempt->denial);
        *detail = attempt->verdict.detail;
        return (struct candidate){CANDIDATE_DENIED, attempt->verdict.reason};
    }
    if (attempt->variant && objection_find(attempt)) {
        *detail = attempt->objection.detail;
        return (struct candidate){CANDIDATE_DENIED, attempt->objection.reason};
    }
    return (struct candidate){state_of(attempt, request_started_ns, detail)};
}

static void keep_plan(struct attempt *attempt, const struct ovd_plan *plan)
{
    struct entry *entry = attempt->entry;
    struct recipe recipe =
        pool_kernel_recipe(attempt_override(attempt), &entry->device->target, plan);

    attempt->plan = memcpy(alloc_zeroed(1, sizeof *plan), plan, sizeof *plan);
    attempt->variant = *plan->declined ? NULL : variant_get(entry->dispatcher, &recipe);
    attempt->setback = (struct setback){0};
    attempt->checked_serial = 0;
    if (attempt->variant) {
        struct suspect suspect = entry_suspect(entry, attempt->variant);
        denylist_id(&suspect, DENY_CLASS, attempt->class_id);
    }
}

static void on_answer(struct question *question, const struct ovd_plan *plan,
                      const struct failure *failure)
{
    struct attempt *attempt = (struct attempt *)question;
    struct entry *entry = attempt->entry;
    struct suspect suspect = entry_suspect(entry, attempt->planning->code);

    if (plan)
        keep_plan(attempt, plan);
    else if (failure && failure->reason && attempt->may_blame)
        denials_blame(entry->dispatcher, &suspect, DENY_CLASS, failure);
    else if (failure)
        setback_record(&attempt->setback, failure);
    attempt->asking = false;
    attempt->may_blame = false;
    dispatcher_wake(entry->dispatcher);
    entry_release(entry);
}

/* The question holds one reference to the entry, so any other is somebody waiting. */
static bool still_wanted(struct question *question)
{
    struct attempt *attempt = (struct attempt *)question;

    return attempt->entry->user == ENTRY_NO_USER ||
           ((attempt->may_blame || attempt->entry->references > 1) && !attempt_is_denied(attempt));
}

static void ask_planner(struct attempt *attempt)
{
    struct entry *entry = attempt->entry;

    attempt->asking = true;
    attempt->question = (struct question){.problem = &entry->problem,
                                          .target = &entry->device->target,
                                          .urgent = attempt->may_blame,
                                          .still_wanted = still_wanted,
                                          .answered = on_answer};
    attempt->planning->planner.code_fd = attempt->planning->code->code.fd;
    entry_hold(entry);
    planner_ask(&attempt->planning->planner, &attempt->question);
}

void attempt_prepare(struct attempt *attempt, bool may_blame)
{
    struct variant *planner = attempt->planning->code;
    struct entry *entry = attempt->entry;

    if (attempt->variant) {
        variant_load(attempt->variant);
    } else if (planner->state != VARIANT_READY) {
        variant_load(planner);
        variant_compile(planner, pool_planner_limits, may_blame ? entry : NULL);
    } else {
        attempt->may_blame |= may_blame;
        if (!attempt->asking)
            ask_planner(attempt);
    }
}
