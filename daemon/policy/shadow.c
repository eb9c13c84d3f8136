#include "daemon/policy/shadow.h"

#include <search.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "base/text.h"
#include "daemon/policy/coverage.h"

/*
 * Bounds the time that a pathological policy takes. Ordinary rules need far fewer steps, even in a
 * policy of the greatest size.
 */
#define MAX_STEPS 500000000

/* What an op's index costs for each rule of the policy. Any number of guards may need one. */
#define INDEX_STEPS_PER_RULE 100

struct op_coverage {
    const struct op *op;
    struct coverage *coverage;
};

struct search {
    const struct policy *policy;
    int64_t steps_left;
    void *coverages; /* a tsearch tree of struct op_coverage */
    /* The earlier rule that shadows the current one, unless it takes `several`. */
    const struct policy_rule *shadowed_by;
    bool several;
};

static int by_op(const void *a, const void *b)
{
    return strcmp(((const struct op_coverage *)a)->op->name,
                  ((const struct op_coverage *)b)->op->name);
}

static struct coverage *coverage_of(struct search *search, const struct op *op)
{
    struct op_coverage **found = tfind(&(struct op_coverage){op}, &search->coverages, by_op);

    if (found)
        return (*found)->coverage;

    struct op_coverage *entry = alloc_zeroed(1, sizeof *entry);
    *entry = (struct op_coverage){op, coverage_new(search->policy, op, &search->steps_left)};
    if (!tsearch(entry, &search->coverages, by_op))
        abort();
    search->steps_left -= (int64_t)search->policy->rule_count * INDEX_STEPS_PER_RULE;
    return entry->coverage;
}

static void free_coverage(void *entry)
{
    coverage_free(((struct op_coverage *)entry)->coverage);
    free(entry);
}

/* Whether earlier rules match all of this rule's calls of one op on one back end. */
static bool is_shadowed(struct search *search, const struct policy_rule *rule, const struct op *op,
                        enum backend backend)
{
    struct coverage *coverage = coverage_of(search, op);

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
    struct search search = {policy, MAX_STEPS};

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
    tdestroy(search.coverages, free_coverage);
}
