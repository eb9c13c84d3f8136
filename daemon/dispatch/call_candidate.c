#include "daemon/dispatch/call_candidate.h"

#include "daemon/dispatch/policy_refusal.h"
#include "daemon/dispatch/prepare.h"
#include "daemon/dispatch/replan.h"
#include "daemon/dispatch/trial_queue.h"

/* Whether this daemon has made the denied variant from the same version of the override. */
static bool is_of_this_build(const struct call_candidate *candidate, const Ovd__Denial *denial)
{
    const struct variant *variant;

    LIST_FOREACH (variant, &candidate->known->dispatcher->variants, link) {
        if (strcmp(variant->hash, denial->variant) == 0)
            return variant->recipe.override == candidate->override;
    }
    return false;
}

/*
 * Whether a denial from live data, made for another variant of this code, covers the candidate. It
 * does if the denied call would get this variant and an unchanged plan, or if that is not known.
 */
static bool is_of_this_plan(void *context, const Ovd__Denial *denial)
{
    struct call_candidate *candidate = context;
    const struct known_call *known = candidate->known;
    const struct variant *variant = NULL;

    /* Then it is for other defines. Asking the planner would only hold up this variant's calls. */
    if (is_of_this_build(candidate, denial))
        return false;

    enum replan_result result =
        replan(known->dispatcher, candidate->override, known->device, denial, true, &variant);

    candidate->replanning = result == REPLAN_ASKED;
    return result == REPLAN_SAME ? variant == candidate->variant : result != REPLAN_CHANGED;
}

static bool kernel_is_denied(struct call_candidate *candidate, struct denylist *denylist)
{
    struct denial_target target = known_call_target(candidate->known, candidate->variant);

    return denylist_find(denylist, &target, &candidate->brief) ||
           denylist_find_by_code(denylist, &target, is_of_this_plan, candidate, &candidate->brief);
}

bool call_candidate_is_denied(struct call_candidate *candidate)
{
    struct known_call *known = candidate->known;
    struct denylist *denylist = &known->dispatcher->denylist;

    if (known->supposed || candidate->replanning ||
        candidate->checked_serial != denylist->serial + 1) {
        struct origin origin = dispatcher_origin(known->dispatcher, known->device, known->user);
        struct denial_target planner = known_call_target(known, candidate->planner->code);

        candidate->checked_serial = known->supposed ? 0 : denylist->serial + 1;
        candidate->replanning = false;
        candidate->denied =
            denylist_find_ban(denylist, candidate->override, &known->shape,
                              known->supposed ? NULL : &origin, &candidate->brief) ||
            denylist_find(denylist, &planner, &candidate->brief) ||
            (candidate->variant && kernel_is_denied(candidate, denylist));
    }
    return candidate->denied;
}

static enum candidate_state state_of(struct call_candidate *candidate, uint64_t started_ns,
                                     const char **detail)
{
    const struct variant *code = candidate->plan ? candidate->variant : candidate->planner->code;

    if (!code) {
        *detail = candidate->plan->declined;
        return CANDIDATE_UNSUPPORTED;
    }

    const struct backoff *backoff =
        code->state == VARIANT_READY ? &candidate->backoff : &code->backoff;
    if (backoff_is_active(backoff, started_ns)) {
        *detail = backoff->detail;
        return backoff_state(backoff);
    }
    if (!candidate->plan || code->state < VARIANT_ABSENT) {
        *detail = candidate->plan ? "its code is being loaded" : "its planner has not answered yet";
        return CANDIDATE_PREPARING;
    }
    if (code->state == VARIANT_READY)
        return trial_queue_state(candidate, started_ns, detail);
    *detail =
        code->state == VARIANT_ABSENT ? "it has not been compiled yet" : "it is being compiled";
    return code->state == VARIANT_ABSENT ? CANDIDATE_NEW : CANDIDATE_COMPILING;
}

static void note_use(struct variant *code, uint64_t time_ns)
{
    if (code && code->used_ns < time_ns)
        code->used_ns = time_ns;
}

struct candidate_status call_candidate_status(struct call_candidate *candidate,
                                              uint64_t request_started_ns, const char **detail)
{
    note_use(candidate->planner->code, request_started_ns);
    note_use(candidate->variant, request_started_ns);
    candidate->refusal.reason = NULL;
    *candidate->denial = '\0';
    if (call_candidate_is_denied(candidate)) {
        if (candidate->replanning) {
            *detail = "its planner has not yet said whether a denial's plan has changed";
            return (struct candidate_status){CANDIDATE_PREPARING};
        }
        memcpy(candidate->denial, candidate->brief.id, sizeof candidate->denial);
        *detail = candidate->brief.detail;
        return (struct candidate_status){CANDIDATE_DENIED, candidate->brief.reason};
    }
    if (candidate->variant && policy_refusal_find(candidate)) {
        *detail = candidate->refusal.detail;
        return (struct candidate_status){CANDIDATE_DENIED, candidate->refusal.reason};
    }
    return (struct candidate_status){state_of(candidate, request_started_ns, detail)};
}

/* The query itself holds the known call once, so any other hold is somebody waiting. */
static bool still_wanted(struct plan_query *query)
{
    struct call_candidate *candidate = (struct call_candidate *)query;

    return (candidate->may_blame || candidate->known->item.pins > 1) &&
           !call_candidate_is_denied(candidate);
}

void call_candidate_prepare(struct call_candidate *candidate, bool may_blame)
{
    prepare_plan(candidate, may_blame, still_wanted);
}
