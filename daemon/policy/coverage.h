/* An index of a policy's rules for one op, which finds the earlier rules that take a rule's calls.
 */
#pragma once

#include "daemon/policy/policy.h"

/* Searches take their work from *steps_left, and find nothing more once that has run out. */
struct coverage *coverage_new(const struct policy *policy, const struct op *op,
                              int64_t *steps_left);
void coverage_free(struct coverage *coverage);

/* Chooses the calls that the next two ask about. Rules must come in the policy's order. */
void coverage_select(struct coverage *coverage, const struct policy_rule *rule,
                     enum backend backend);

/* The first earlier rule that takes all of the calls, or NULL. */
const struct policy_rule *coverage_find_rule(struct coverage *coverage);

/* Whether earlier rules take them all that each fall short in the same single attribute. */
bool coverage_is_split_among_rules(struct coverage *coverage);
