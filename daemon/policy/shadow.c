#include "daemon/policy/shadow.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "base/text.h"
#include "daemon/policy/coverage.h"

/*
 * Bounds the time that a pathological policy takes. Ordinary rules need far fewer steps, even in a
 * policy of the greatest size.
 */
#define MAX_STEPS 500000000

struct search {
    int64_t steps_left;
    size_t op_count;
    struct coverage **coverages; /* in the order of op_table */
    /* The earlier rule that shadows the current one, unless it takes `several`. */
    const struct policy_rule *shadowed_by;
    bool several;
};

/* Whether earlier rules match all of this rule's calls of one op on one back end. */
static bool is_shadowed(struct search *search, const struct policy_rule *rule, const struct op *op,
                        enum backend backend)
{
    struct coverage *coverage = search->coverages[op_index(op)];

    coverage_select(coverage, rule, backend);

    const struct policy_rule *shadowed_by = coverage_find_rule(coverage);
    search->several |= !shadowed_by || (search->shadowed_by && search->shadowed_by != shadowed_by);
    search->shadowed_by = shadowed_by;
    return shadowed_by || coverage_is_split_among_rules(coverage);
}

static bool never_matches(struct search *search, const struct policy_rule *rule)
{
    search->shadowed_by = NULL;
    search->several = false;
    for (size_t i = 0; i < rule->matcher.filter_count; i++) {
        for (enum backend backend = 0; backend < BACKEND_COUNT; backend++) {
            if (matcher_accepts_backend(&rule->matcher, backend) &&
                !is_shadowed(search, rule, rule->matcher.filters[i].op, backend))
                return false;
        }
    }
    return true;
}

static char *describe(const struct policy_rule *rule, const char *unnamed, char *out, size_t size)
{
    if (*rule->name)
        snprintf(out, size, "rule '%s'", rule->name);
    else
        text_copy(out, size, unnamed);
    return out;
}

void shadow_find(const struct policy *policy, const char *path,
                 void (*warn)(void *context, const char *warning), void *context)
{
    struct search search = {MAX_STEPS};

    while (op_table[search.op_count])
        search.op_count++;
    search.coverages = alloc_zeroed(search.op_count, sizeof(struct coverage *));
    for (size_t i = 0; i < search.op_count; i++)
        search.coverages[i] = coverage_new(policy, op_table[i], &search.steps_left);
    for (size_t i = 0; i < policy->rule_count && search.steps_left > 0; i++) {
        const struct policy_rule *rule = &policy->rules[i];
        char text[256] = "", name[POLICY_RULE_NAME_BYTES + 8];

        if (never_matches(&search, rule)) {
            text_append(text, sizeof text,
                        "%s can never match: ", describe(rule, "this rule", name, sizeof name));
            if (search.several || !search.shadowed_by)
                text_append(text, sizeof text, "earlier rules take all of its calls between them");
            else
                text_append(text, sizeof text, "%s on line %zu takes all of its calls",
                            describe(search.shadowed_by, "the rule", name, sizeof name),
                            search.shadowed_by->line);
        } else if (search.steps_left <= 0) {
            text_copy(text, sizeof text, "the search for rules that can never match stops here");
        } else {
            continue;
        }

        char *warning =
            alloc_format("%s:%zu:%zu: warning: %s", path, rule->line, rule->column, text);
        warn(context, text_sanitize(warning, false));
        free(warning);
    }
    for (size_t i = 0; i < search.op_count; i++)
        coverage_free(search.coverages[i]);
    free(search.coverages);
}
