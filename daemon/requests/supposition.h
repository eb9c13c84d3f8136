/* For a dry run: a rule that the client gives, to decide by in place of the policy in force. */
#pragma once

#include "daemon/server/client.h"

struct supposition {
    char rule[POLICY_RULE_NAME_BYTES];
    struct policy_settings settings;
    const struct override *use[REGISTRY_MAX_OVERRIDES];
    const struct op *guard;
};

/*
 * Checks a supposition about a shape of `op`. The caller frees *supposition, which is NULL if the
 * message is. It needs privilege, as it can run planners that the policy keeps out.
 */
int supposition_read(const struct client *client, const Ovd__Supposition *message,
                     const struct op *op, struct supposition **supposition, struct error *err);
