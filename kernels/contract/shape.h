/*
 * A shape is the values of an op's attributes for one call. Its class is all the shapes whose token
 * counts round up to the same power of two. This converts between shapes, calls and KEY=VALUE text.
 */
#pragma once

#include "kernels/contract/call.h"
#include "kernels/contract/range.h"

#define SHAPE_TEXT_BYTES 384
#define SHAPE_VALUE_BYTES 24
#define SHAPE_MAX_TOKENS (INT64_C(1) << 62)

struct shape {
    const struct op *op;
    int64_t values[OP_MAX_ATTRS]; /* SHAPE_ANY only in a pattern */
};

/* Parses one value. Words ignore case. PyTorch's dtype names and true/false are accepted too. */
int shape_parse_value(const struct op_attr *attr, const char *text, int64_t *value,
                      struct error *err);
const char *shape_format_value(const struct op_attr *attr, int64_t value,
                               char out[SHAPE_VALUE_BYTES]);

/*
 * Takes the next item of a list such as "8,65..128": a value, or a range of numbers. After the last
 * one, *list is NULL.
 */
int shape_parse_item(const struct op_attr *attr, const char **list, struct value_range *item,
                     struct error *err);

/* The text that `keys` give for this attribute, if that is a range or a list. Otherwise NULL. */
const char *shape_find_list(const struct op_attr *attr, char *const *keys, size_t count);

/* Parses a pattern: a shape in which the attributes that no key names are SHAPE_ANY. */
int shape_parse_pattern(const struct op *op, char *const *keys, size_t count, struct shape *pattern,
                        struct error *err);

/*
 * Like shape_parse_pattern, but keys may name scalars too. Those are set in *call, which has no
 * tensors yet. A key may also have a range or a list, and then gives range_representative of its
 * first item.
 */
int shape_parse_keys(const struct op *op, char *const *keys, size_t count, struct shape *pattern,
                     struct call *call, struct error *err);

/*
 * Makes a checked call of the shape that `keys` describe, with defaults for what they leave out.
 * Keys may name scalars too. Unless it is in place, operand i lies in buffer i, at an offset that
 * gives it its alignment.
 */
int shape_example(const struct op *op, char *const *keys, size_t count, struct call *call,
                  struct error *err);

/* The steps of shape_example that follow shape_parse_keys. */
int shape_fill_defaults(struct shape *shape, struct error *err);
int shape_make_call(const struct shape *shape, struct call *call, struct error *err);

/* shape_example and shape_parse_pattern from one string, with spaces between the keys. */
int shape_example_text(const struct op *op, const char *keys, struct call *call, struct error *err);
int shape_pattern_text(const struct op *op, const char *keys, struct shape *pattern,
                       struct error *err);

/* ERR_INVALID, with a message that lists the op's attributes, and its scalars if `scalars`. */
int shape_unknown_key(const struct op *op, const char *name, bool scalars, struct error *err);

struct shape shape_of(const struct call *call);

/* False if an attribute is SHAPE_ANY, or the token count is above SHAPE_MAX_TOKENS. */
bool shape_has_class(const struct shape *shape);

/* The shape with its token dimension rounded up to a power of two. */
struct shape shape_class(const struct shape *shape);

/* The token counts of the shape's class. */
struct value_range shape_class_counts(const struct shape *shape);

/* "m=64 n=4096 ...", without the attributes that are SHAPE_ANY. Returns `out`. */
char *shape_format(const struct shape *shape, char out[SHAPE_TEXT_BYTES]);

/*
 * These give keys that match every shape of a class, so that a ban made from them covers it. The
 * first gives "m=65..128 ...". The second gives "m=100,65..128 ...", which as a call's keys is
 * still the shape itself. A shape with no class is written as it is. Both return `out`.
 */
char *shape_format_class(const struct shape *shape, char out[SHAPE_TEXT_BYTES]);
char *shape_format_with_class(const struct shape *shape, char out[SHAPE_TEXT_BYTES]);

/*
 * Like shape_format_class, for a class that is known only as text. The op is the one that has
 * exactly those keys, or a guard. If there is none, the text is copied.
 */
char *shape_format_class_text(const char *keys, char out[SHAPE_TEXT_BYTES]);
