#include "daemon/policy/values.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/text.h"
#include "kernels/contract/shape.h"

enum { BOUND_MIN, BOUND_MAX, BOUND_MULTIPLE_OF, BOUND_COUNT };

static void add_range(struct value_set *set, struct value_range range)
{
    /* The array is full whenever its count is a power of two. */
    if ((set->count & (set->count - 1)) == 0)
        set->ranges = alloc_resize(set->ranges, set->count ? 2 * set->count : 1, sizeof range);
    set->ranges[set->count++] = range;
}

void values_add(struct value_set *set, int64_t value)
{
    add_range(set, (struct value_range){value, value, 1});
}

void values_clear(struct value_set *set)
{
    free(set->ranges);
    *set = (struct value_set){0};
}

bool values_overlap(const struct value_set *set, int64_t min, int64_t max)
{
    for (size_t i = 0; i < set->count; i++) {
        struct value_range part = set->ranges[i];

        part.min = part.min > min ? part.min : min;
        part.max = part.max < max ? part.max : max;
        if (range_has(&part, range_last(&part)))
            return true;
    }
    return set->count == 0;
}

static bool contains_range(const struct value_set *set, const struct value_range *inner)
{
    for (size_t i = 0; i < set->count; i++) {
        const struct value_range *outer = &set->ranges[i];

        if (inner->min == inner->max ? range_has(outer, inner->min)
                                     : outer->min <= inner->min && inner->max <= outer->max &&
                                           inner->multiple_of % outer->multiple_of == 0)
            return true;
    }
    return false;
}

bool values_include(const struct value_set *set, const struct value_set *inner)
{
    bool all = inner->count > 0;

    for (size_t i = 0; all && i < inner->count; i++)
        all = contains_range(set, &inner->ranges[i]);
    return all || set->count == 0;
}

bool values_accept(const struct value_set *set, int64_t value)
{
    for (size_t i = 0; i < set->count; i++) {
        if (range_has(&set->ranges[i], value))
            return true;
    }
    return set->count == 0;
}

static bool can_match(const struct value_range *range, const struct op_attr *attr)
{
    if (!attr->alignment)
        return range_has(range, range_last(range));
    for (int64_t align = 1; align <= OVD_MAX_ALIGN; align *= 2) {
        if (range_has(range, align))
            return true;
    }
    return false;
}

static int read_range(const struct document *doc, const struct field *item,
                      const struct op_attr *attr, struct value_set *set)
{
    struct field fields[BOUND_COUNT] = {{"min"}, {"max"}, {"multiple_of"}};
    int64_t bounds[BOUND_COUNT] = {0, INT64_MAX, 1};
    char text[128] = "";

    if (attr->words)
        return document_fail(doc, item->value,
                             "'%s' is not a number, so it takes a value or a list, and no min, "
                             "max or multiple_of",
                             attr->name);
    if (fields_read(doc, item, fields, BOUND_COUNT))
        return ERR_INVALID;
    for (int i = 0; i < BOUND_COUNT; i++) {
        if (!fields[i].value)
            continue;
        if (fields_count(doc, &fields[i], &bounds[i]))
            return ERR_INVALID;
        text_append(text, sizeof text, "%s%s: %" PRId64, *text ? ", " : "", fields[i].name,
                    bounds[i]);
    }

    struct value_range range = {bounds[BOUND_MIN], bounds[BOUND_MAX], bounds[BOUND_MULTIPLE_OF]};
    if (!*text)
        return document_fail(doc, item->value,
                             "%s: '{}' is empty: expected min, max or multiple_of", attr->name);
    if (fields[BOUND_MULTIPLE_OF].value && range.multiple_of == 0)
        return document_fail(doc, fields[BOUND_MULTIPLE_OF].value,
                             "multiple_of: '0' is not valid: expected 1 or more");
    if (!can_match(&range, attr))
        return document_fail(doc, item->value, "%s: '{%s}' can never match: %s", attr->name, text,
                             range.min > range.max ? "min is above max"
                             : attr->alignment     ? "no alignment is in that range"
                                                   : "no multiple is in that range");
    add_range(set, range);
    return 0;
}

static int parse_item(const struct op_attr *attr, const char *text, struct value_set *set,
                      struct error *err)
{
    struct value_range range = {.multiple_of = 1};

    if (attr->words || !strstr(text, "..")) {
        if (shape_parse_value(attr, text, &range.min, err))
            return err->code;
        range.max = range.min;
    } else if (range_parse(text, &range, err)) {
        return error_set(err, err->code, "%s: %s", attr->name, err->message);
    } else if (!can_match(&range, attr)) {
        return error_set(err, ERR_INVALID,
                         "%s: '%s' can never match: no alignment is in that range", attr->name,
                         text);
    }
    add_range(set, range);
    return 0;
}

static int refuse_leading_zero(const struct op_attr *attr, const char *text, struct error *err)
{
    if (attr->words || text[0] != '0' || !isdigit((unsigned char)text[1]))
        return 0;
    return error_set(err, ERR_INVALID,
                     "%s: '%.80s' starts with a zero: write numbers as 1048576 or 1_048_576",
                     attr->name, text);
}

int values_parse(const struct op_attr *attr, const char *text, struct value_set *set,
                 struct error *err)
{
    char *copy = alloc_string(text), *rest = copy;
    int rc = 0;

    /* As a list, 1,048,576 would be three small numbers, and not the one that was meant. */
    for (const char *item; !rc && (item = strsep(&rest, ","));) {
        rc = strchr(text, ',') ? refuse_leading_zero(attr, item, err) : 0;
        if (!rc)
            rc = parse_item(attr, item, set, err);
    }
    free(copy);
    return rc;
}

int values_read(const struct document *doc, const struct field *item, const struct op_attr *attr,
                struct value_set *set)
{
    const char *text;

    if (item->value->type == YAML_MAPPING_NODE)
        return read_range(doc, item, attr, set);
    if (fields_text(doc, item, &text))
        return ERR_INVALID;
    /*
     * Refuse leading zeros: YAML reads [1,048,576] as three numbers, and some of its versions read
     * 010 as octal. A bare 16,384 is more likely one number than two, so it is not parsed as a
     * list.
     */
    if (refuse_leading_zero(attr, text, doc->err) ||
        (attr->words || strstr(text, "..") ? values_parse : parse_item)(attr, text, set, doc->err))
        return document_fail(doc, item->value, "%s", doc->err->message);
    return 0;
}
