/* Finds shadowed rules: those that can never match, because earlier rules match all their calls. */
#pragma once

#include "daemon/policy/policy.h"

/*
 * Calls `warn` with "path:line:column: warning: message" for each shadowed rule. It reports no
 * false positives, but may miss a rule whose calls earlier rules divide up by more than one key.
 */
void shadow_find(const struct policy *policy, const char *path,
                 void (*warn)(void *context, const char *warning), void *context);
