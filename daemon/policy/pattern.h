/* The shapes of one op that a ban covers, as keys: "m=65..128 n=4096,8192 dtype=bf16". */
#pragma once

#include "daemon/policy/matcher.h"

#define PATTERN_LIMIT_BYTES 2048

/* Each leaves the pattern for matcher_clear_filter, even if it fails. */
int pattern_parse(const struct op *op, char *const *keys, size_t count, struct op_filter *pattern,
                  struct error *err);

/* One more key. ERR_NOT_FOUND for a name or a word that the op lacks. */
int pattern_add(struct op_filter *pattern, const char *name, const char *values, struct error *err);

/* Keys in the op's order and values in theirs, so that one pattern has one text. The caller frees.
 */
char *pattern_format(const struct op_filter *pattern);
char *pattern_format_values(const struct op_filter *pattern, int attr);

/* That its text is within the limit. */
int pattern_check_size(const struct op_filter *pattern, struct error *err);

enum pattern_cover { COVERS_NONE, COVERS_SOME, COVERS_ALL };

/* How many of a class's shapes it matches. */
enum pattern_cover pattern_covers(const struct op_filter *pattern, const struct shape *class);
