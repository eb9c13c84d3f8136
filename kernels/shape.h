/* A shape: the values of an op's attributes, and their KEY=VALUE text. */
#pragma once

#include "kernels/call.h"

#define SHAPE_TEXT_BYTES 384
#define SHAPE_VALUE_BYTES 24

struct shape {
    const struct op *op;
    int64_t values[OP_MAX_ATTRS]; /* SHAPE_ANY only in a pattern */
};

/* One attribute's value. Words ignore case, dtypes take PyTorch's names, yes/no true/false. */
int shape_parse_value(const struct op_attr *attr, const char *text, int64_t *value,
                      struct error *err);
const char *shape_format_value(const struct op_attr *attr, int64_t value,
                               char out[SHAPE_VALUE_BYTES]);

/* A pattern: attributes that no key names are SHAPE_ANY. */
int shape_parse_pattern(const struct op *op, char *const *keys, size_t count, struct shape *pattern,
                        struct error *err);

/* The same, but keys may name scalars too. They are set in *call, which has no tensors yet. */
int shape_parse_keys(const struct op *op, char *const *keys, size_t count, struct shape *pattern,
                     struct call *call, struct error *err);

/*
 * A checked call of the shape that `keys` describe, with defaults for what they leave out. Keys
 * may name scalars too. Operand i lies in buffer i, at the offset that gives it its alignment,
 * unless it is in place.
 */
int shape_example(const struct op *op, char *const *keys, size_t count, struct call *call,
                  struct error *err);

/* shape_example and shape_parse_pattern from one string, with spaces between the keys. */
int shape_example_text(const struct op *op, const char *keys, struct call *call, struct error *err);
int shape_pattern_text(const struct op *op, const char *keys, struct shape *pattern,
                       struct error *err);

struct shape shape_of(const struct call *call);

/* False for a pattern with gaps, or a count of tokens with no power of two to be rounded up to. */
bool shape_has_class(const struct shape *shape);

/* The shape with its token dimension rounded up to a power of two. */
struct shape shape_class(const struct shape *shape);

/* "m=64 n=4096 ...", without the attributes that are SHAPE_ANY. Returns `out`. */
char *shape_format(const struct shape *shape, char out[SHAPE_TEXT_BYTES]);
