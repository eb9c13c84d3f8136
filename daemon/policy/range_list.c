#include "daemon/policy/range_list.h"

#include <stdlib.h>
#include <sys/param.h>

#include "base/alloc.h"

/*
 * How many values of one range are checked one by one before the search gives up. That is needed
 * where the covering ranges have a different multiple_of.
 */
#define MAX_SINGLE_VALUES 256

static int by_min(const void *a, const void *b)
{
    int64_t first = ((const struct range_entry *)a)->range.min;
    int64_t second = ((const struct range_entry *)b)->range.min;

    return (first > second) - (first < second);
}

struct range_list *range_list_new(const struct value_set *set)
{
    size_t count = MAX(set->count, 1);
    struct range_list *list = alloc_zeroed(1, sizeof *list + count * sizeof *list->entries);

    list->count = count;
    for (size_t i = 0; i < count; i++) {
        struct value_range range =
            set->count ? set->ranges[i] : (struct value_range){0, INT64_MAX, 1};

        range.max = range_last(&range);
        range.min = range.max - (range.max - range.min) / range.multiple_of * range.multiple_of;
        list->entries[i].range = range;
    }
    qsort(list->entries, count, sizeof *list->entries, by_min);
    for (size_t i = 0; i < count; i++)
        list->entries[i].reach =
            MAX(list->entries[i].range.max, i ? list->entries[i - 1].reach : 0);
    return list;
}

/* Returns the first range that fits. The list is sorted, so that one has the lowest `min`. */
const struct value_range *range_list_find(const struct range_list *list, int64_t value,
                                          int64_t step, int64_t *steps_left)
{
    size_t low = 0, high = list->count;

    while (low < high) {
        size_t middle = (low + high) / 2;
        if (list->entries[middle].reach < value)
            low = middle + 1;
        else
            high = middle;
    }
    for (; low < list->count && list->entries[low].range.min <= value && --*steps_left > 0; low++) {
        const struct value_range *range = &list->entries[low].range;
        if (range_has(range, value) && step % range->multiple_of == 0)
            return range;
    }
    return NULL;
}

/* Walks down from the range's last value. Each step skips all that one covering range contains. */
static bool is_covered(const struct value_range *range, range_finder *find, void *context)
{
    int singles = 0;

    for (int64_t top = range->max; top >= range->min;) {
        int64_t value = top - top % range->multiple_of;
        const struct value_range *covering =
            value > range->min ? find(context, value, range->multiple_of) : NULL;

        if (!covering &&
            (!find(context, value, value) || (value > range->min && ++singles > MAX_SINGLE_VALUES)))
            return false;
        top = (covering ? covering->min : value) - 1;
    }
    return true;
}

bool range_list_is_covered(const struct range_list *list, range_finder *find, void *context)
{
    for (size_t i = 0; i < list->count; i++) {
        if (!is_covered(&list->entries[i].range, find, context))
            return false;
    }
    return true;
}
