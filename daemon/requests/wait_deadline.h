/* How long a call waits for something better to serve it. Runs and leases wait alike. */
#pragma once

#include "daemon/dispatch/decide.h"
#include "daemon/server/request.h"

struct wait_deadline {
    uint64_t until_ns; /* 0 if there is nothing to wait for */
    bool for_proof;    /* it waits for a compile and a trial, not only for planning and the cache */
};

/* `wait` is the call's own flag. Under `first_call: auto` it waits until `brief_until_ns`. */
struct wait_deadline wait_deadline_of(const struct request *request,
                                      const struct decision *decision, bool wait,
                                      uint64_t brief_until_ns);
