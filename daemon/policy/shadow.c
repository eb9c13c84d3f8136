#include "daemon/policy/shadow.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "base/text.h"
#include "daemon/policy/rule.h"

/* The work grows as the square of a policy's size. This much is enough for 10,000 rules. */
#define MAX_STEPS 500000000
/* Of one range, where only ranges with other multiples hold them. */
#define MAX_SINGLE_VALUES 256

struct search {
    const struct policy *policy;
    int64_t steps_left;
    const struct rule *hider; /* of the rule in hand, unless there are `several` */
    bool several;
};

static const struct value_range *find_range(struct search *search, const struct value_set *set,
                                            int64_t value)
{
    for (size_t i = 0; i < set->count && --search->steps_left > 0; i++) {
        if (range_has(&set->ranges[i], value))
            return &set->ranges[i];
    }
    return NULL;
}

/* Walks down from the range's last value, past as much as each range of the set holds. */
static bool range_is_within(struct search *search, struct value_range range,
                            const struct value_set *set)
{
    int singles = 0;

    for (int64_t top = range.max; top >= 0;) {
        int64_t value = top - top % range.multiple_of;
        if (value < range.min)
            break;

        const struct value_range *holder = find_range(search, set, value);
        if (!holder)
            return false;

        bool holds_all = range.multiple_of % holder->multiple_of == 0;
        if (!holds_all && ++singles > MAX_SINGLE_VALUES)
            return false;
        top = (holds_all ? holder->min : value) - 1;
    }
    return true;
}

/* Whether `set`, which is not empty, holds every value that `inner` accepts. */
static bool is_within(struct search *search, const struct op_attr *attr,
                      const struct value_set *inner, const struct value_set *set)
{
    bool within = true;

    if (attr->words) {
        for (int64_t word = 0; within && attr->words[word]; word++)
            within = !values_accept(inner, word) || find_range(search, set, word);
    } else if (attr->alignment) {
        for (int64_t align = 1; within && align <= OVD_MAX_ALIGN; align *= 2)
            within = !values_accept(inner, align) || find_range(search, set, align);
    } else if (!inner->count) {
        within = range_is_within(search, (struct value_range){0, INT64_MAX, 1}, set);
    } else {
        for (size_t i = 0; within && i < inner->count; i++)
            within = range_is_within(search, inner->ranges[i], set);
    }
    return within;
}

static bool takes_all_devices(struct search *search, const struct matcher *earlier,
                              const struct matcher *later, enum backend backend)
{
    if (!values_include(&earlier->users, &later->users) ||
        !values_include(&earlier->devices, &later->devices))
        return false;
    if (!matcher_takes_backend(earlier, backend) || (earlier->archs.count && !later->archs.count))
        return false;
    for (size_t i = 0; earlier->archs.count && i < later->archs.count; i++) {
        int64_t arch = later->archs.ranges[i].min;
        if (matcher_backend_of_arch(arch) == backend && !find_range(search, &earlier->archs, arch))
            return false;
    }
    return true;
}

/* Counts, as far as 2, the attributes in which `earlier` lacks some value. *gap is the last. */
static int count_gaps(struct search *search, const struct op_filter *earlier,
                      const struct op_filter *later, int *gap)
{
    int gaps = 0;

    for (int i = 0; gaps < 2 && i < later->op->attr_count; i++) {
        if (earlier->attrs[i].count &&
            !is_within(search, &later->op->attrs[i], &later->attrs[i], &earlier->attrs[i])) {
            *gap = i;
            gaps++;
        }
    }
    return gaps;
}

/* By one earlier rule, or by several that each fall short in the same single attribute. */
static bool is_hidden(struct search *search, const struct rule *rule,
                      const struct op_filter *filter, enum backend backend)
{
    struct value_set pooled[OP_MAX_ATTRS] = {0};
    bool hidden = false;

    for (const struct rule *earlier = search->policy->rules;
         !hidden && earlier < rule && --search->steps_left > 0; earlier++) {
        const struct op_filter *theirs = matcher_filter(&earlier->matcher, filter->op);
        if (!theirs || !takes_all_devices(search, &earlier->matcher, &rule->matcher, backend))
            continue;

        int gap = 0, gaps = count_gaps(search, theirs, filter, &gap);
        for (size_t i = 0; gaps == 1 && i < theirs->attrs[gap].count; i++, search->steps_left--)
            values_add_range(&pooled[gap], theirs->attrs[gap].ranges[i]);
        hidden = gaps == 0;
        if (hidden) {
            search->several |= search->hider && search->hider != earlier;
            search->hider = earlier;
        }
    }
    for (int i = 0; i < filter->op->attr_count; i++) {
        if (!hidden && pooled[i].count &&
            is_within(search, &filter->op->attrs[i], &filter->attrs[i], &pooled[i]))
            hidden = search->several = true;
        values_clear(&pooled[i]);
    }
    return hidden;
}

static bool never_matches(struct search *search, const struct rule *rule)
{
    search->hider = NULL;
    search->several = false;
    for (size_t i = 0; i < rule->matcher.filter_count; i++) {
        for (enum backend backend = 0; backend < BACKEND_COUNT; backend++) {
            if (matcher_takes_backend(&rule->matcher, backend) &&
                !is_hidden(search, rule, &rule->matcher.filters[i], backend))
                return false;
        }
    }
    return true;
}

static char *describe(const struct rule *rule, const char *unnamed, char *out, size_t size)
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
        const struct rule *rule = &policy->rules[i];
        char text[256] = "", name[POLICY_RULE_NAME_BYTES + 8];

        if (never_matches(&search, rule)) {
            text_append(text, sizeof text,
                        "%s can never match: ", describe(rule, "this rule", name, sizeof name));
            if (search.several || !search.hider)
                text_append(text, sizeof text, "earlier rules take all of its calls between them");
            else
                text_append(text, sizeof text, "%s on line %zu takes all of its calls",
                            describe(search.hider, "the rule", name, sizeof name),
                            search.hider->line);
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
}
