/* One call of a guard, and the names under which its verdicts are stored. */
#pragma once

#include "daemon/dispatch/dispatcher.h"

#define GUARD_IDENTITY_DIGITS 64

struct guard_call {
    struct override override; /* it has only a name and an op */
    struct shape shape;
    const struct device *device;
    uid_t user;
    char identity[GUARD_IDENTITY_DIGITS + 1];
    /* The next two are empty unless the call has an identity and a whole shape. */
    char variant[DIGEST_TEXT_BYTES];
    char class_id[STORE_ID_BYTES];
};

/* `identity` may be empty, and the shape may lack keys: only bans and the policy apply then. */
struct guard_call guard_call_make(const struct shape *shape, const struct device *device,
                                  uid_t user, const char *identity);

/* Checks a client's message, which may be NULL. The call then has a variant. */
int guard_call_decode(const struct dispatcher *dispatcher, const Ovd__GuardCall *message,
                      uid_t user, struct guard_call *call, struct error *err);

static inline int64_t guard_call_tokens(const struct guard_call *call)
{
    return call->shape.values[GUARD_M];
}

/* The results of these two point into the call. */
Ovd__GuardOwner guard_call_owner(const struct guard_call *call);
struct denial_target guard_call_target(const struct dispatcher *dispatcher,
                                       const struct guard_call *call);
