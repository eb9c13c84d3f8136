/* Says where a decided call runs: leased to the caller, isolated in an executor, or declined. */
#pragma once

#include "daemon/dispatch/decide.h"

struct route {
    enum { ROUTE_DECLINED, ROUTE_ISOLATED, ROUTE_LEASED } kind;
    char *name;                     /* as on the wire */
    char why[FAILURE_DETAIL_BYTES]; /* empty unless it is isolated */
    bool reported;                  /* it is isolated because of a fault report */
};

struct route route_of(const struct decision *decision, uid_t uid);
