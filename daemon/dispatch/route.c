#include "daemon/dispatch/route.h"

#include "daemon/denials/hang_reports.h"
#include "daemon/store/class_text.h"
#include "proto/frame.h"

static Ovd__Fault *find_report(const struct call_candidate *candidate, uid_t uid)
{
    const struct known_call *known = candidate->known;
    struct faults *faults = &known->dispatcher->faults;
    char class[SHAPE_TEXT_BYTES];

    if (!faults->stored)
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
    int64_t expires = 0;

    if (fault && fault->hang && faults_is_in_force(fault) &&
        (fault->hang->suspected || candidate->known->device->is_exclusive)) {
        expires = hang_reports_expire(&candidate->known->dispatcher->faults, fault);
        frame_free(fault);
        fault = find_report(candidate, uid);
    }

    bool reported = fault && faults_is_in_force(fault);
    struct route route = {ROUTE_LEASED,
                          "leased",
                          .reported = reported,
                          .provisional =
                              !why && reported && fault->hang && fault->hang->provisional,
                          .suspect = hang_reports_is_remembered(fault),
                          .expires = expires};

    if (why || reported) {
        route.kind = ROUTE_ISOLATED;
        route.name = "isolated";
    }
    if (reported)
        snprintf(route.why, sizeof route.why, "fault report %s is in force for this user: %s",
                 fault->id, fault->detail);
    else if (why)
        text_copy(route.why, sizeof route.why, why);
    text_sanitize(route.why, false);
    frame_free(fault);
    return route;
}

void route_note_clean_call(const struct call_candidate *candidate, uid_t uid)
{
    struct faults *faults = &candidate->known->dispatcher->faults;
    Ovd__Fault *fault = faults->hang_count ? find_report(candidate, uid) : NULL;

    if (fault && fault->hang && faults_is_in_force(fault))
        hang_reports_count_clean_call(faults, fault);
    frame_free(fault);
}
