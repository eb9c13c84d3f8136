/* The classes of guards whose trials could not be held, and when each may be tried again. */
#pragma once

#include "daemon/dispatch/backoff.h"
#include "daemon/dispatch/guard_call.h"

/* Past this many, the user's oldest is forgotten. */
#define GUARD_BACKOFFS_MAX_PER_USER 256

struct guard_backoff {
    TAILQ_ENTRY(guard_backoff) link;
    struct guard_call call;
    int64_t created;
    uint64_t policy_serial;
    struct backoff backoff;
};

/* `failure` has no reason. Calls of the class with fewer tokens than this one do not back off. */
void guard_backoffs_record(struct dispatcher *dispatcher, const struct guard_call *call,
                           const struct failure *failure);

/* The call's backoff, which may have run out, or NULL. It is valid until the next change. */
const struct backoff *guard_backoffs_find(const struct dispatcher *dispatcher,
                                          const struct guard_call *call);

/* For a call whose trial has passed. */
void guard_backoffs_forget(struct dispatcher *dispatcher, const struct guard_call *call);
