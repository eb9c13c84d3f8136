/* Says where a decided call runs: leased to the caller, isolated in an executor, or declined. */
#pragma once

#include "daemon/dispatch/decide.h"

struct route {
    enum { ROUTE_DECLINED, ROUTE_ISOLATED, ROUTE_LEASED } kind;
    char *name;                     /* as on the wire */
    char why[FAILURE_DETAIL_BYTES]; /* empty unless it is isolated */
    bool reported;                  /* it is isolated because of a fault report */
    bool is_hang;                   /* which is of a hang, so clean calls can end it */
    bool provisional; /* only a report that spares the holders of the lease isolates it */
    bool suspect;     /* a report of a hang has lately cleared itself */
    int64_t expires;  /* the date at which the fault report ends by itself, or 0 */
};

/* A class of a kernel that one user calls, as fault reports know it. */
struct route_subject {
    struct faults *faults;
    uid_t user;
    const char *class_id, *code_hash;
    const struct device *device;
    const struct shape *shape;
};

struct route route_of(const struct decision *decision, uid_t uid);

/* For a kernel that serves. `why` is the policy's reason to isolate it, or NULL. */
struct route route_of_subject(const struct route_subject *subject, const char *why);

/* Tells that isolated calls of the subject have run, and nothing went wrong. */
void route_note_clean_calls(const struct route_subject *subject, uint64_t calls);

/* Whether the user has reported wrong results of this candidate, so that each call is audited. */
bool route_has_mismatch(const struct call_candidate *candidate, uid_t uid);

/* Tells that an executor has served the user's call with this candidate, and nothing went wrong. */
void route_note_clean_call(const struct call_candidate *candidate, uid_t uid, bool was_audited);
