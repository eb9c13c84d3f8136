#include "daemon/dispatch/route.h"

#include "proto/frame.h"

struct route route_of(const struct decision *decision, uid_t uid)
{
    if (decision->choice.serves == CHOICE_NONE)
        return (struct route){ROUTE_DECLINED, "declined"};

    const struct attempt *attempt = decision->attempts[decision->choice.serves];
    const char *why = policy_why_isolated(decision->match.settings, attempt_override(attempt));
    Ovd__Fault *fault = faults_find(&attempt->entry->dispatcher->faults, uid, attempt->class_id);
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
