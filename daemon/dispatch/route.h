/* Where a user's call is to run: in the caller, in an executor, or not on an override at all. */
#pragma once

#include "daemon/dispatch/decide.h"

struct route {
    enum { ROUTE_DECLINED, ROUTE_ISOLATED, ROUTE_LEASED } kind;
    char *name;                     /* as on the wire */
    char why[FAILURE_DETAIL_BYTES]; /* empty unless it is isolated */
    bool reported;                  /* a fault report is why */
};

struct route route_of(const struct decision *decision, uid_t uid);
