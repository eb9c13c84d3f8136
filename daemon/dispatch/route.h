/* Says where a decided call runs: leased to the caller, isolated in an executor, or declined. */
#pragma once

#include "daemon/dispatch/decide.h"

struct route {
    enum { ROUTE_DECLINED, ROUTE_ISOLATED, ROUTE_LEASED } kind;
    char *name;                     /* as on the wire */
    char why[FAILURE_DETAIL_BYTES]; /* empty unless it is isolated */
    bool reported;                  /* it is isolated because of a fault report */
    bool provisional; /* and only because of one that spares the clients that hold the lease */
    bool suspect;     /* a report of a hang has lately cleared itself */
    int64_t expires;  /* the date at which the fault report ends by itself, or 0 */
};

struct route route_of(const struct decision *decision, uid_t uid);

/* Tells that an executor has served the user's call with this candidate, and nothing went wrong. */
void route_note_clean_call(const struct call_candidate *candidate, uid_t uid);
