/* Sorts JSON lists. Each function returns a new list of the same items, which the caller frees. */
#pragma once

#include <jansson.h>

/* `compare` gets pointers to json_t pointers, as from qsort. */
json_t *sort_list(const json_t *list, int (*compare)(const void *a, const void *b));

/* In order of `created`, and then of `id`. */
json_t *sort_oldest_first(const json_t *list);
