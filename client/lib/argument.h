/* Checks of the arguments that callers pass. Each public struct begins with its own size. */
#pragma once

#include "client/lib/api_call.h"

/*
 * `name` is the struct's name without "ovd_". `least` is the smallest size accepted, and `known`
 * the size in this library. A larger struct is accepted if its extra bytes are all zero.
 */
int argument_check_struct(struct api_call *api, const char *name, const void *given, size_t least,
                          size_t known);
int argument_check_flags(struct api_call *api, const char *name, uint64_t flags, uint64_t known);

/* Zeroes a result struct except for its size, so fields that this library lacks read as zero. */
int argument_clear_result(struct api_call *api, const char *name, void *result, size_t least);

/* `name` has the struct and the field, as in "request.tensors". */
int argument_check_array(struct api_call *api, const char *name, const void *array, size_t count,
                         size_t limit);
int argument_check_sizes(struct api_call *api, const char *tensor, int rank, const int64_t *sizes);
