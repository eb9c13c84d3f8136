/* A pattern: the shapes of one op that a ban covers, such as "m=65..128 n=4096,8192". */
#pragma once

#include "daemon/policy/matcher.h"

#define PATTERN_LIMIT_BYTES 2048

/*
 * Parses KEY=VALUES strings. The caller clears the pattern with matcher_clear_filter, even after a
 * failure.
 */
int pattern_parse(const struct op *op, char *const *keys, size_t count, struct op_filter *pattern,
                  struct error *err);

/* Adds one key to a pattern. Returns ERR_NOT_FOUND for a key or a word that the op lacks. */
int pattern_add(struct op_filter *pattern, const char *name, const char *values, struct error *err);

/*
 * These format a whole pattern, or one attribute's values. Keys follow the op's order and values
 * are sorted, so the text does not depend on the order of input. The caller frees the result.
 */
char *pattern_format(const struct op_filter *pattern);
char *pattern_format_values(const struct op_filter *pattern, int attr);

/* Checks that the pattern's text fits in PATTERN_LIMIT_BYTES. */
int pattern_check_size(const struct op_filter *pattern, struct error *err);

enum pattern_cover { COVERS_NONE, COVERS_SOME, COVERS_ALL };

/* Whether the pattern matches none, some or all of the shapes in a shape class. */
enum pattern_cover pattern_covers(const struct op_filter *pattern, const struct shape *class);
