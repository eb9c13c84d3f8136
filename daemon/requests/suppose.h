/* Deciding as if a policy that is not in force were. */
#pragma once

#include "daemon/dispatch/decide.h"

struct supposition {
    char rule[POLICY_RULE_NAME_BYTES];
    struct policy_settings settings;
    const struct override *use[REGISTRY_MAX_OVERRIDES];
};

/* The caller frees it. */
int suppose_read(const Ovd__Supposition *message, const struct registry *registry,
                 struct supposition **supposition, struct error *err);

/* As `decide`, which it is if `supposition` is NULL. */
void suppose_decide(const struct supposition *supposition, struct entry *entry,
                    uint64_t request_started_ns, struct decision *decision);
