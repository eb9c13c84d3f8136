/* Whether a call that an override serves is audited, and what follows from the audit's result. */
#pragma once

#include "daemon/dispatch/known_call.h"

enum audit_kind {
    AUDIT_NONE,
    AUDIT_SHARE, /* the policy gives a share of calls, or the user has reported a mismatch */
    AUDIT_AUTO,  /* it says `audit: auto`, so the audit gives way to the call */
};

struct audit {
    enum audit_kind kind;
    uint64_t started_ns;
    /* Has a reason if the variant is to be denied. Its evidence points into the job's result. */
    struct failure failure;
};

/* Call it once each time that a candidate is about to run. */
enum audit_kind audit_due(struct call_candidate *candidate, uid_t user, bool is_retry);

/* False, with *audit unchanged, if an AUDIT_AUTO might not end well before `deadline_ns`. */
bool audit_begin(struct audit *audit, enum audit_kind kind, struct call_candidate *candidate,
                 uint64_t deadline_ns);

/* Counts the audit, and sets audit->failure. */
void audit_end(struct audit *audit, struct call_candidate *candidate,
               const struct job_result *result);
