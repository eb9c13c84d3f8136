/* A sorted list of one key's ranges, for testing whether other ranges cover all its values. */
#pragma once

#include "daemon/policy/values.h"

struct range_list {
    size_t count;
    struct range_entry {
        struct value_range range; /* `min` and `max` are both multiples of `multiple_of` */
        int64_t reach;            /* the greatest value of this range and those before it */
    } entries[];
};

/* Sorts a set's ranges. An empty set gives one range of all values. The caller frees the list. */
struct range_list *range_list_new(const struct value_set *set);

/* Returns a range that contains `value` and whose multiple_of divides `step`, or NULL. */
typedef const struct value_range *range_finder(void *context, int64_t value, int64_t step);

/* A range_finder's search, in `list`. Each range that it examines costs one of *steps_left. */
const struct value_range *range_list_find(const struct range_list *list, int64_t value,
                                          int64_t step, int64_t *steps_left);

/*
 * Whether the ranges that `find` returns cover every value in the list. A true result is certain,
 * but a false one may mean that the search gave up.
 */
bool range_list_is_covered(const struct range_list *list, range_finder *find, void *context);
