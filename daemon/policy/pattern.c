#include "daemon/policy/pattern.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"

int pattern_add(struct op_filter *pattern, const char *name, const char *values, struct error *err)
{
    const struct op *op = pattern->op;
    int index = op_attr_index(op, name);

    if (index < 0) {
        shape_unknown_key(op, name, false, err);
        return err->code = ERR_NOT_FOUND;
    }
    if (pattern->attrs[index].count)
        return error_set(err, ERR_INVALID, "key '%s' is given twice", name);

    int rc = values_parse(&op->attrs[index], values, &pattern->attrs[index], err);
    return rc && op->attrs[index].words ? (err->code = ERR_NOT_FOUND) : rc;
}

int pattern_parse(const struct op *op, char *const *keys, size_t count, struct op_filter *pattern,
                  struct error *err)
{
    int rc = 0;

    *pattern = (struct op_filter){op};
    for (size_t i = 0; !rc && i < count; i++) {
        char *name = alloc_string(keys[i]), *values = name;

        strsep(&values, "=");
        if (!values)
            rc = error_set(err, ERR_INVALID, "'%.80s' is not KEY=VALUE", name);
        else if (pattern_add(pattern, name, values, err))
            rc = err->code = ERR_INVALID;
        free(name);
    }
    return rc ? rc : pattern_check_size(pattern, err);
}

static int compare_ranges(const void *first, const void *second)
{
    const struct value_range *a = first, *b = second;

    if (a->min != b->min)
        return a->min < b->min ? -1 : 1;
    if (a->max != b->max)
        return a->max < b->max ? -1 : 1;
    return (a->multiple_of > b->multiple_of) - (a->multiple_of < b->multiple_of);
}

static void write_values(FILE *stream, const struct op_attr *attr, const struct value_set *set)
{
    struct value_range *sorted = alloc_zeroed(set->count, sizeof *sorted);
    char text[RANGE_TEXT_BYTES];

    memcpy(sorted, set->ranges, set->count * sizeof *sorted);
    qsort(sorted, set->count, sizeof *sorted, compare_ranges);
    for (size_t i = 0; i < set->count; i++) {
        if (i == 0 || compare_ranges(&sorted[i - 1], &sorted[i]) != 0)
            fprintf(stream, "%s%s", i ? "," : "",
                    attr->words ? attr->words[sorted[i].min] : range_format(&sorted[i], text));
    }
    free(sorted);
}

char *pattern_format_values(const struct op_filter *pattern, int attr)
{
    char *text;
    size_t size;
    FILE *stream = open_memstream(&text, &size);

    assert(stream);
    write_values(stream, &pattern->op->attrs[attr], &pattern->attrs[attr]);
    fclose(stream);
    return text;
}

char *pattern_format(const struct op_filter *pattern)
{
    char *text;
    size_t size;
    FILE *stream = open_memstream(&text, &size);

    assert(stream);
    for (int i = 0; i < pattern->op->attr_count; i++) {
        if (pattern->attrs[i].count) {
            fprintf(stream, "%s%s=", ftell(stream) ? " " : "", pattern->op->attrs[i].name);
            write_values(stream, &pattern->op->attrs[i], &pattern->attrs[i]);
        }
    }
    fclose(stream);
    return text;
}

int pattern_check_size(const struct op_filter *pattern, struct error *err)
{
    char *text = pattern_format(pattern);
    size_t size = strlen(text);

    free(text);
    if (size > PATTERN_LIMIT_BYTES)
        return error_set(err, ERR_LIMIT,
                         "the keys take %zu bytes, and the limit is %d: use ranges, or two bans",
                         size, PATTERN_LIMIT_BYTES);
    return 0;
}

enum pattern_cover pattern_covers(const struct op_filter *pattern, const struct shape *class)
{
    enum pattern_cover cover = pattern->op == class->op ? COVERS_ALL : COVERS_NONE;
    int tokens = class->op->token_attr(class->values);

    for (int i = 0; cover != COVERS_NONE && i < class->op->attr_count; i++) {
        struct value_range range =
            i == tokens ? shape_class_counts(class)
                        : (struct value_range){class->values[i], class->values[i], 1};
        struct value_set all = {&range, 1};

        if (!values_overlap(&pattern->attrs[i], range.min, range.max))
            cover = COVERS_NONE;
        else if (!values_include(&pattern->attrs[i], &all))
            cover = COVERS_SOME;
    }
    return cover;
}
