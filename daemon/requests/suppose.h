/* Dry runs: deciding under a rule that the client gives, in place of the policy in force. */
#pragma once

#include "daemon/dispatch/decide.h"

struct supposition {
    char rule[POLICY_RULE_NAME_BYTES];
    struct policy_settings settings;
    const struct override *use[REGISTRY_MAX_OVERRIDES];
};

/* Checks the message against the registry. The caller frees *supposition. */
int suppose_read(const Ovd__Supposition *message, const struct registry *registry,
                 struct supposition **supposition, struct error *err);

/* Like `decide`, but under the supposition, unless that is NULL. */
void suppose_decide(const struct supposition *supposition, struct known_call *known,
                    uint64_t request_started_ns, struct decision *decision);
