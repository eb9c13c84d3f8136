/* A key's ranges in sorted order, for asking whether they hold all the values of another range. */
#pragma once

#include "daemon/policy/values.h"

struct range_list {
    size_t count;
    struct range_entry {
        struct value_range range; /* its ends are among its values */
        int64_t reach;            /* the greatest value of this range and those before it */
    } entries[];
};

/* An empty set gives the one range of all values. The caller frees the list. */
struct range_list *range_list_new(const struct value_set *set);

/* Finds a range that holds `value` and whose multiple_of divides `step`. NULL if there is none. */
typedef const struct value_range *range_finder(void *context, int64_t value, int64_t step);

/* Of those in the list. Each range that it looks at takes one from *steps_left. */
const struct value_range *range_list_find(const struct range_list *list, int64_t value,
                                          int64_t step, int64_t *steps_left);

/* Whether ranges that `find` gives hold every value of the list. It may err, but only with false.
 */
bool range_list_is_covered(const struct range_list *list, range_finder *find, void *context);
