/*
 * An index of a policy's rules for one op. It finds the earlier rules that match all of a given
 * rule's calls, which is how shadowed rules are detected.
 */
#pragma once

#include "daemon/policy/policy.h"

/* Searches subtract their work from *steps_left, and find nothing once it has run out. */
struct coverage *coverage_new(const struct policy *policy, const struct op *op,
                              int64_t *steps_left);
void coverage_free(struct coverage *coverage);

/*
 * Selects the calls that `rule` matches on `backend`, for the two queries below. Rules must be
 * selected in the policy's order.
 */
void coverage_select(struct coverage *coverage, const struct policy_rule *rule,
                     enum backend backend);

/* The first earlier rule that matches all of the selected calls, or NULL. */
const struct policy_rule *coverage_find_rule(struct coverage *coverage);

/*
 * Whether several earlier rules together match all of the selected calls. It finds only rules that
 * divide up the values of one attribute, while each covers every other key in full.
 */
bool coverage_is_split_among_rules(struct coverage *coverage);
