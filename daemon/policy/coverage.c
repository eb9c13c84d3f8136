/*
 * Each key of a `match` is a dimension. A rule is one or more boxes, each with one range in every
 * dimension, and each box is stored as a point of a k-d tree.
 *
 * Suppose rule A matches all of rule B's calls. Then one of A's boxes contains any sample call of
 * B, and in each dimension A's list spans B's. The tree finds the boxes that meet these two cheap
 * conditions, and only their rules are checked in full.
 */
#include "daemon/policy/coverage.h"

#include <stdlib.h>
#include <sys/param.h>

#include "base/alloc.h"
#include "base/array.h"
#include "daemon/policy/kdtree.h"
#include "daemon/policy/range_list.h"

/* The keys other than `backend` and the op's attributes. Their values are never negative. */
static const size_t CONDITIONS[] = {
    offsetof(struct matcher, archs),
    offsetof(struct matcher, users),
    offsetof(struct matcher, devices),
};

/* Keys are numbered: the backend, then CONDITIONS, then the op's attributes. */
#define KEY_BACKEND 0
#define KEY_FIRST_ATTR (1 + (int)ARRAY_COUNT(CONDITIONS))
#define MAX_KEYS (KEY_FIRST_ATTR + OP_MAX_ATTRS)
#define NO_DIMENSION (-1)

/* A rule has up to this many boxes for each range in its lists. */
#define BOXES_PER_RANGE 4

/*
 * The coordinates that a box has for each dimension: the bounds and the multiple_of of its range,
 * and the bounds of the rule's whole list. The tree tracks only minimums, so maximums are stored as
 * their bitwise complements, marked NOT_.
 */
enum { BOX_MIN, BOX_NOT_MAX, BOX_STEP, BOX_NOT_STEP, LIST_MIN, LIST_NOT_MAX, PER_DIMENSION };

struct dimension {
    int key;
    int64_t *starts; /* the lower bounds of all rules' ranges, sorted */
    size_t start_count;
    struct range_list *wanted; /* the values of the selected calls */
    int64_t sample;            /* one of the wanted values */
};

/* One rule's values in one dimension. */
struct extent {
    struct range_list *list;
    /* Boxes move to the list's next range every `stride` boxes. If 0, each spans the list. */
    size_t stride;
};

struct indexed_rule {
    const struct policy_rule *rule;
    struct extent *extents;
    size_t first_box, box_count;
    uint64_t checked_in; /* the search that `covers_all` was computed for */
    bool covers_all;
};

struct coverage {
    const struct policy *policy;
    const struct op *op;
    int64_t *steps_left;
    struct dimension dimensions[MAX_KEYS];
    int dimension_count;
    struct indexed_rule *rules;   /* those that match the op */
    struct indexed_rule **owners; /* the rule of each box */
    size_t rule_count, enabled_count;
    struct kdtree *tree; /* NULL until it is needed */
    uint64_t search;
    /*
     * In this dimension a rule need not cover all the wanted values. It needs only a range that
     * fits `value` and `step`, as range_finder defines them. NO_DIMENSION if there is none.
     */
    int split_dimension;
    int64_t value, step;
};

struct list_search {
    const struct range_list *list;
    int64_t *steps_left;
};

static const struct value_set *set_of(const struct coverage *coverage,
                                      const struct policy_rule *rule, int key)
{
    if (key >= KEY_FIRST_ATTR)
        return &matcher_filter(&rule->matcher, coverage->op)->attrs[key - KEY_FIRST_ATTR];
    if (key == KEY_BACKEND)
        return &rule->matcher.backends;
    return (const struct value_set *)((const char *)&rule->matcher + CONDITIONS[key - 1]);
}

static int64_t last_of(const struct range_list *list)
{
    return list->entries[list->count - 1].reach;
}

/* The last coordinate is the box's number, which follows the order of the rules. */
static int64_t box_coordinate(const void *context, size_t box, int which)
{
    const struct coverage *coverage = context;
    const struct indexed_rule *indexed = coverage->owners[box];

    if (which == coverage->dimension_count * PER_DIMENSION)
        return (int64_t)box;

    const struct extent *extent = &indexed->extents[which / PER_DIMENSION];
    const struct range_list *list = extent->list;
    struct value_range range = {list->entries[0].range.min, last_of(list), 1};
    which %= PER_DIMENSION;
    if (which < LIST_MIN && list->count == 1)
        range = list->entries[0].range;
    else if (which < LIST_MIN && extent->stride)
        range = list->entries[(box - indexed->first_box) / extent->stride % list->count].range;
    /* An open range ends at its last multiple. Round that up, so that all open ranges end alike. */
    if (range.max > INT64_MAX - range.multiple_of)
        range.max = INT64_MAX;
    return (int64_t[]){range.min,          ~range.max, range.multiple_of,
                       ~range.multiple_of, range.min,  ~range.max}[which];
}

static int by_value(const void *a, const void *b)
{
    return (*(const int64_t *)a > *(const int64_t *)b) -
           (*(const int64_t *)a < *(const int64_t *)b);
}

static size_t count_starts_up_to(const struct dimension *dimension, int64_t value)
{
    size_t low = 0, high = dimension->start_count;

    while (low < high) {
        size_t middle = (low + high) / 2;
        if (dimension->starts[middle] <= value)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/*
 * Returns the range of `list` whose lower bound the fewest other ranges share, since it best tells
 * its rule from the others. *sharing gets their count, or SIZE_MAX for a list of one range.
 */
static const struct value_range *find_rarest(const struct dimension *dimension,
                                             const struct range_list *list, size_t *sharing)
{
    const struct value_range *rarest = &list->entries[0].range;

    *sharing = SIZE_MAX;
    for (size_t i = 0; list->count > 1 && i < list->count; i++) {
        const struct value_range *range = &list->entries[i].range;
        size_t count = count_starts_up_to(dimension, range->min) -
                       count_starts_up_to(dimension, range->min - 1);
        if (count < *sharing) {
            *sharing = count;
            rarest = range;
        }
    }
    return rarest;
}

/* A key that no rule has needs no dimension. */
static void add_dimension(struct coverage *coverage, int key)
{
    struct dimension dimension = {key};
    size_t ranges = 0;

    for (size_t i = 0; i < coverage->rule_count; i++)
        ranges += set_of(coverage, coverage->rules[i].rule, key)->count;
    if (!ranges)
        return;
    dimension.starts = alloc_zeroed(ranges + coverage->rule_count, sizeof *dimension.starts);
    for (size_t i = 0; i < coverage->rule_count; i++) {
        struct indexed_rule *indexed = &coverage->rules[i];
        struct range_list *list = range_list_new(set_of(coverage, indexed->rule, key));

        indexed->extents = alloc_resize(indexed->extents, (size_t)coverage->dimension_count + 1,
                                        sizeof *indexed->extents);
        indexed->extents[coverage->dimension_count] = (struct extent){list};
        for (size_t j = 0; j < list->count; j++)
            dimension.starts[dimension.start_count++] = list->entries[j].range.min;
    }
    qsort(dimension.starts, dimension.start_count, sizeof *dimension.starts, by_value);
    coverage->dimensions[coverage->dimension_count++] = dimension;
}

/*
 * Splitting a list multiplies the number of boxes, which is limited. So the lists with the rarest
 * ranges are split first.
 */
static void split_into_boxes(const struct coverage *coverage, struct indexed_rule *indexed)
{
    size_t sharing[MAX_KEYS], most_boxes = 0;

    for (int i = 0; i < coverage->dimension_count; i++) {
        find_rarest(&coverage->dimensions[i], indexed->extents[i].list, &sharing[i]);
        most_boxes +=
            sharing[i] == SIZE_MAX ? 0 : BOXES_PER_RANGE * indexed->extents[i].list->count;
    }
    indexed->box_count = 1;
    for (int turn = 0; turn < coverage->dimension_count; turn++) {
        int next = 0;
        for (int i = 1; i < coverage->dimension_count; i++)
            next = sharing[i] < sharing[next] ? i : next;

        struct extent *extent = &indexed->extents[next];
        if (sharing[next] != SIZE_MAX && indexed->box_count * extent->list->count <= most_boxes) {
            extent->stride = indexed->box_count;
            indexed->box_count *= extent->list->count;
        }
        sharing[next] = SIZE_MAX;
    }
}

static void build(struct coverage *coverage)
{
    const struct policy *policy = coverage->policy;
    size_t boxes = 0;

    coverage->rules = alloc_zeroed(policy->rule_count, sizeof *coverage->rules);
    for (size_t i = 0; i < policy->rule_count; i++) {
        if (matcher_accepts_op(&policy->rules[i].matcher, coverage->op))
            coverage->rules[coverage->rule_count++].rule = &policy->rules[i];
    }
    for (int key = 0; key < KEY_FIRST_ATTR + coverage->op->attr_count; key++)
        add_dimension(coverage, key);
    for (size_t i = 0; i < coverage->rule_count; i++) {
        coverage->rules[i].first_box = boxes;
        split_into_boxes(coverage, &coverage->rules[i]);
        boxes += coverage->rules[i].box_count;
    }
    coverage->owners = alloc_zeroed(boxes, sizeof(struct indexed_rule *));
    for (size_t i = 0; i < coverage->rule_count; i++) {
        for (size_t box = 0; box < coverage->rules[i].box_count; box++)
            coverage->owners[coverage->rules[i].first_box + box] = &coverage->rules[i];
    }

    struct kdtree_points points = {boxes, coverage->dimension_count * PER_DIMENSION + 1,
                                   box_coordinate, coverage};
    for (int i = 0; i < points.coordinates; i++)
        points.splits_last[i] = i % PER_DIMENSION >= LIST_MIN || i == points.coordinates - 1;
    coverage->tree = kdtree_new(&points);
}

struct coverage *coverage_new(const struct policy *policy, const struct op *op, int64_t *steps_left)
{
    struct coverage *coverage = alloc_zeroed(1, sizeof *coverage);

    coverage->policy = policy;
    coverage->op = op;
    coverage->steps_left = steps_left;
    return coverage;
}

void coverage_free(struct coverage *coverage)
{
    for (size_t i = 0; i < coverage->rule_count; i++) {
        for (int j = 0; j < coverage->dimension_count; j++)
            free(coverage->rules[i].extents[j].list);
        free(coverage->rules[i].extents);
    }
    for (int i = 0; i < coverage->dimension_count; i++) {
        free(coverage->dimensions[i].starts);
        free(coverage->dimensions[i].wanted);
    }
    kdtree_free(coverage->tree);
    free(coverage->rules);
    free(coverage->owners);
    free(coverage);
}

/* The values of a key that the rule's calls on this back end can have. */
static struct range_list *list_wanted(const struct coverage *coverage,
                                      const struct policy_rule *rule, enum backend backend, int key)
{
    const struct op_attr *attr =
        key >= KEY_FIRST_ATTR ? &coverage->op->attrs[key - KEY_FIRST_ATTR] : NULL;
    const struct value_set *set = set_of(coverage, rule, key);
    struct value_set possible = {0};

    if (key == KEY_BACKEND)
        values_add(&possible, backend);
    for (size_t i = 0; set == &rule->matcher.archs && i < set->count; i++) {
        if (matcher_backend_of_arch(set->ranges[i].min) == backend)
            values_add(&possible, set->ranges[i].min);
    }
    for (int64_t word = 0; attr && attr->words && attr->words[word]; word++) {
        if (values_accept(set, word))
            values_add(&possible, word);
    }
    for (int64_t align = 1; attr && attr->alignment && align <= OVD_MAX_ALIGN; align *= 2) {
        if (values_accept(set, align))
            values_add(&possible, align);
    }

    struct range_list *list = range_list_new(possible.count ? &possible : set);
    values_clear(&possible);
    return list;
}

void coverage_select(struct coverage *coverage, const struct policy_rule *rule,
                     enum backend backend)
{
    if (!coverage->tree)
        build(coverage);
    for (; coverage->rules[coverage->enabled_count].rule < rule; coverage->enabled_count++) {
        const struct indexed_rule *indexed = &coverage->rules[coverage->enabled_count];
        for (size_t box = 0; box < indexed->box_count; box++)
            kdtree_enable(coverage->tree, indexed->first_box + box);
    }
    for (int i = 0; i < coverage->dimension_count; i++) {
        struct dimension *dimension = &coverage->dimensions[i];
        size_t sharing;

        free(dimension->wanted);
        dimension->wanted = list_wanted(coverage, rule, backend, dimension->key);

        /* Avoid 0 as the sample: it is a multiple of everything, so it rules out few boxes. */
        const struct value_range *range = find_rarest(dimension, dimension->wanted, &sharing);
        dimension->sample = range->min ? range->min : MIN(range->multiple_of, range->max);
    }
}

static bool may_contain(void *context, const int64_t *corner)
{
    const struct coverage *coverage = context;

    for (int i = 0; i < coverage->dimension_count; i++, corner += PER_DIMENSION) {
        const struct dimension *dimension = &coverage->dimensions[i];
        bool is_split = i == coverage->split_dimension;
        int64_t value = is_split ? coverage->value : dimension->sample;
        int64_t step = is_split ? coverage->step : value;

        if (value < corner[BOX_MIN] || value > ~corner[BOX_NOT_MAX])
            return false;
        if (!is_split && (dimension->wanted->entries[0].range.min < corner[LIST_MIN] ||
                          last_of(dimension->wanted) > ~corner[LIST_NOT_MAX]))
            return false;
        /* Prune if no number between the least and the greatest multiple_of can divide the step. */
        if (step && corner[BOX_STEP] > 1 &&
            (step - 1) / ~corner[BOX_NOT_STEP] >= step / corner[BOX_STEP])
            return false;
    }
    return --*coverage->steps_left > 0;
}

static const struct value_range *find_in_list(void *context, int64_t value, int64_t step)
{
    const struct list_search *search = context;

    return range_list_find(search->list, value, step, search->steps_left);
}

static const struct value_range *find_in_split_dimension(const struct coverage *coverage,
                                                         size_t box)
{
    return range_list_find(coverage->owners[box]->extents[coverage->split_dimension].list,
                           coverage->value, coverage->step, coverage->steps_left);
}

static bool accepts(void *context, size_t box)
{
    struct coverage *coverage = context;
    struct indexed_rule *indexed = coverage->owners[box];

    if (indexed->checked_in != coverage->search) {
        indexed->checked_in = coverage->search;
        indexed->covers_all = true;
        for (int i = 0; indexed->covers_all && i < coverage->dimension_count; i++)
            indexed->covers_all =
                i == coverage->split_dimension ||
                range_list_is_covered(
                    coverage->dimensions[i].wanted, find_in_list,
                    &(struct list_search){indexed->extents[i].list, coverage->steps_left});
    }
    return indexed->covers_all &&
           (coverage->split_dimension == NO_DIMENSION || find_in_split_dimension(coverage, box));
}

static size_t find_box(struct coverage *coverage, int objective)
{
    return kdtree_find(coverage->tree,
                       &(struct kdtree_query){objective, may_contain, accepts, coverage});
}

static void begin_search(struct coverage *coverage, int split_dimension)
{
    coverage->search++;
    coverage->split_dimension = split_dimension;
}

const struct policy_rule *coverage_find_rule(struct coverage *coverage)
{
    begin_search(coverage, NO_DIMENSION);

    size_t box = find_box(coverage, coverage->dimension_count * PER_DIMENSION);
    return box == KDTREE_NONE ? NULL : coverage->owners[box]->rule;
}

static const struct value_range *find_in_rules(void *context, int64_t value, int64_t step)
{
    struct coverage *coverage = context;

    coverage->value = value;
    coverage->step = step;

    size_t box = find_box(coverage, coverage->split_dimension * PER_DIMENSION + BOX_MIN);
    return box == KDTREE_NONE ? NULL : find_in_split_dimension(coverage, box);
}

bool coverage_is_split_among_rules(struct coverage *coverage)
{
    for (int i = 0; i < coverage->dimension_count; i++) {
        const struct dimension *dimension = &coverage->dimensions[i];

        begin_search(coverage, i);
        /* Try the sample first, since it is the value most likely to be uncovered. */
        if (dimension->key >= KEY_FIRST_ATTR &&
            find_in_rules(coverage, dimension->sample, dimension->sample) &&
            range_list_is_covered(dimension->wanted, find_in_rules, coverage))
            return true;
    }
    return false;
}
