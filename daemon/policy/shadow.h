/* Finding the rules of a policy that can never match, as earlier ones take all of their calls. */
#pragma once

#include "daemon/policy/policy.h"

/*
 * Each warning reads "path:line:column: warning: message", and is never wrong. It may miss a rule
 * whose calls are shared out among earlier ones by more than one key.
 */
void shadow_find(const struct policy *policy, const char *path,
                 void (*warn)(void *context, const char *warning), void *context);
