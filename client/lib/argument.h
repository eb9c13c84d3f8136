/* Checks of the structs that callers pass, each of which begins with its own size. */
#pragma once

#include "client/lib/api_call.h"

/* `name` is the struct's, without "ovd_", `least` its size in the first release, and `known` in
 * this. */
int argument_check_struct(struct task *task, const char *name, const void *given, size_t least,
                          size_t known);
int argument_check_flags(struct task *task, const char *name, uint64_t flags, uint64_t known);

/* Zeroes all but the size, so that fields from a newer header than this library's stay zero. */
int argument_clear_result(struct task *task, const char *name, void *result, size_t least);

/* `name` is as "request.tensors". */
int argument_check_array(struct task *task, const char *name, const void *array, size_t count,
                         size_t limit);
int argument_check_sizes(struct task *task, const char *tensor, int rank, const int64_t *sizes);
