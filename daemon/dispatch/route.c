#include "daemon/dispatch/route.h"

#include "daemon/denials/hang_reports.h"
#include "daemon/denials/mismatch_reports.h"
#include "daemon/store/class_text.h"
#include "proto/frame.h"

static Ovd__Fault *find_report(const struct route_subject *subject)
{
    char class[SHAPE_TEXT_BYTES];

    if (!subject->faults->stored || !*subject->class_id)
        return NULL;
    return faults_find(subject->faults, subject->user, subject->class_id,
                       (struct fault_scope){subject->code_hash, subject->device->model,
                                            class_text_format(subject->shape, class)});
}

struct route route_of_subject(const struct route_subject *subject, const char *why)
{
    Ovd__Fault *fault = find_report(subject);
    int64_t expires = 0;

    if (fault && faults_is_in_force(fault) &&
        (fault->mismatch ||
         (fault->hang && (fault->hang->suspected || subject->device->is_exclusive)))) {
        expires =
            (fault->hang ? hang_reports_expire : mismatch_reports_expire)(subject->faults, fault);
        frame_free(fault);
        fault = find_report(subject);
    }

    bool reported = fault && faults_is_in_force(fault);
    struct route route = {ROUTE_LEASED,
                          "leased",
                          .reported = reported,
                          .is_hang = reported && fault->hang,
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

static struct route_subject subject_of(const struct call_candidate *candidate, uid_t uid)
{
    const struct known_call *known = candidate->known;

    return (struct route_subject){
        &known->dispatcher->faults,     uid,           candidate->class_id,
        candidate->override->code_hash, known->device, &known->shape};
}

struct route route_of(const struct decision *decision, uid_t uid)
{
    if (decision->choice.serves == CHOICE_NONE)
        return (struct route){ROUTE_DECLINED, "declined"};

    const struct call_candidate *candidate = decision->candidates[decision->choice.serves];
    struct route_subject subject = subject_of(candidate, uid);
    return route_of_subject(&subject,
                            policy_why_isolated(decision->match.settings, candidate->override));
}

void route_note_clean_calls(const struct route_subject *subject, uint64_t calls)
{
    Ovd__Fault *fault = subject->faults->hang_count ? find_report(subject) : NULL;

    if (fault && fault->hang && faults_is_in_force(fault))
        hang_reports_count_clean_calls(subject->faults, fault, calls);
    frame_free(fault);
}

/* The report of a mismatch that is in force, or NULL. */
static Ovd__Fault *find_mismatch(const struct route_subject *subject)
{
    Ovd__Fault *fault = subject->faults->mismatch_count ? find_report(subject) : NULL;

    if (fault && fault->mismatch && faults_is_in_force(fault))
        return fault;
    frame_free(fault);
    return NULL;
}

bool route_has_mismatch(const struct call_candidate *candidate, uid_t uid)
{
    struct route_subject subject = subject_of(candidate, uid);
    Ovd__Fault *fault = find_mismatch(&subject);
    bool found = fault != NULL;

    frame_free(fault);
    return found;
}

void route_note_clean_call(const struct call_candidate *candidate, uid_t uid, bool was_audited)
{
    struct route_subject subject = subject_of(candidate, uid);
    Ovd__Fault *fault = was_audited ? find_mismatch(&subject) : NULL;

    if (fault)
        mismatch_reports_count_clean_call(subject.faults, fault);
    frame_free(fault);
    route_note_clean_calls(&subject, 1);
}
