#include "client/ovctl/output/sort.h"

#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "client/ovctl/output/member.h"

/* RFC 3339 times in UTC sort as text. */
static int compare_age(const void *a, const void *b)
{
    const json_t *first = *(json_t *const *)a, *second = *(json_t *const *)b;
    int order = strcmp(member_string(first, "created", ""), member_string(second, "created", ""));

    return order ? order : strcmp(member_string(first, "id", ""), member_string(second, "id", ""));
}

json_t *sort_oldest_first(const json_t *list)
{
    return sort_list(list, compare_age);
}

json_t *sort_list(const json_t *list, int (*compare)(const void *a, const void *b))
{
    size_t count = json_array_size(list);
    json_t **order = alloc_zeroed(count, sizeof(json_t *)), *sorted = json_array();

    for (size_t i = 0; i < count; i++)
        order[i] = json_array_get(list, i);
    qsort(order, count, sizeof(json_t *), compare);
    for (size_t i = 0; i < count; i++)
        json_array_append(sorted, order[i]);
    free(order);
    return sorted;
}
