/* The values that one key of a `match` accepts. */
#pragma once

#include "daemon/yaml/fields.h"
#include "kernels/contract/range.h"

/* A set with no ranges stands for a key that is absent, and accepts anything. */
struct value_set {
    struct value_range *ranges;
    size_t count;
};

/* Parses a comma-separated list of an attribute's values and ranges, such as "8,65..128". */
int values_parse(const struct op_attr *attr, const char *text, struct value_set *set,
                 struct error *err);

/* Parses one YAML item. There, a range may also be a mapping of min, max and multiple_of. */
int values_read(const struct document *doc, const struct field *item, const struct op_attr *attr,
                struct value_set *set);
void values_add(struct value_set *set, int64_t value);
void values_clear(struct value_set *set);

bool values_accept(const struct value_set *set, int64_t value);

/* Whether the set accepts at least one value from `min` to `max`. */
bool values_overlap(const struct value_set *set, int64_t min, int64_t max);

/* Whether each of `inner`'s ranges lies within one of the set's. */
bool values_include(const struct value_set *set, const struct value_set *inner);
