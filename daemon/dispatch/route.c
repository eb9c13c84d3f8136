#include "daemon/dispatch/route.h"

#include "daemon/store/class_text.h"
#include "proto/frame.h"

static Ovd__Fault *find_report(const struct call_candidate *candidate, uid_t uid)
{
    const struct known_call *known = candidate->known;
    struct faults *faults = &known->dispatcher->faults;
    char class[SHAPE_TEXT_BYTES];

    if (!faults->count)
        return NULL;
    return faults_find(faults, uid, candidate->class_id,
                       (struct fault_scope){candidate->override->code_hash, known->device->model,
                                            class_text_format(&known->shape, class)});
}

struct route route_of(const struct decision *decision, uid_t uid)
{
    if (decision->choice.serves == CHOICE_NONE)
        return (struct route){ROUTE_DECLINED, "declined"};

    const struct call_candidate *candidate = decision->candidates[decision->choice.serves];
    const char *why = policy_why_isolated(decision->match.settings, candidate->override);
    Ovd__Fault *fault = find_report(candidate, uid);
    if (!why && !fault)
        return (struct route){ROUTE_LEASED, "leased"};

    struct route route = {ROUTE_ISOLATED, "isolated", .reported = fault != NULL};
    if (fault)
        snprintf(route.why, sizeof route.why, "fault report %s is in force for this user: %s",
                 fault->id, fault->detail);
    else
        text_copy(route.why, sizeof route.why, why);
    text_sanitize(route.why, false);
    frame_free(fault);
    return route;
}
