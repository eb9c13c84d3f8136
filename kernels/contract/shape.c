#include "kernels/contract/shape.h"

#include <assert.h>
#include <ctype.h>
#include <inttypes.h>
#include <stdlib.h>
#include <strings.h>

#include "base/array.h"
#include "base/text.h"
#include "base/units.h"
#include "kernels/contract/dtype.h"
#include "kernels/contract/guard_op.h"

#define KEY_NAME_BYTES 48

static const char *canonical_word(const char *text)
{
    static const char *const SYNONYMS[][2] = {
        {"true", "yes"},
        {"1", "yes"},
        {"false", "no"},
        {"0", "no"},
        /* Only guards have these dtypes, so dtype_parse lacks them. */
        {"float64", "f64"},
        {"torch.float64", "f64"},
        {"double", "f64"},
        {"torch.double", "f64"},
        {"float8_e5m2", "e5m2"},
        {"torch.float8_e5m2", "e5m2"}};
    int dtype = dtype_parse(text);

    for (size_t i = 0; i < ARRAY_COUNT(SYNONYMS); i++) {
        if (strcasecmp(text, SYNONYMS[i][0]) == 0)
            return SYNONYMS[i][1];
    }
    return dtype ? dtype_name(dtype) : text;
}

static int parse_word(const struct op_attr *attr, const char *text, int64_t *value,
                      struct error *err)
{
    const char *word = canonical_word(text);
    char known[160] = "";

    for (int i = 0; attr->words[i]; i++) {
        if (strcasecmp(attr->words[i], word) == 0) {
            *value = i;
            return 0;
        }
        text_append_item(known, sizeof known, attr->words[i]);
    }
    return error_set(err, ERR_INVALID, "'%.80s' is not one of %s", text, known);
}

int shape_parse_value(const struct op_attr *attr, const char *text, int64_t *value,
                      struct error *err)
{
    int rc = attr->words ? parse_word(attr, text, value, err) : units_parse_count(text, value, err);

    if (rc)
        return error_set(err, rc, "%s: %s", attr->name, err->message);
    if (attr->alignment && (*value == 0 || OVD_MAX_ALIGN % *value))
        return error_set(err, ERR_INVALID, "%s: '%.80s' is not a power of two up to %d", attr->name,
                         text, OVD_MAX_ALIGN);
    return 0;
}

const char *shape_format_value(const struct op_attr *attr, int64_t value,
                               char out[SHAPE_VALUE_BYTES])
{
    if (attr->words)
        text_copy(out, SHAPE_VALUE_BYTES, attr->words[value]);
    else
        snprintf(out, SHAPE_VALUE_BYTES, "%" PRId64, value);
    return out;
}

int shape_parse_item(const struct op_attr *attr, const char **list, struct value_range *item,
                     struct error *err)
{
    size_t length = strcspn(*list, ",");
    char text[RANGE_TEXT_BYTES], number[SHAPE_VALUE_BYTES];
    int64_t value = 0;

    if (length >= sizeof text)
        return error_set(err, ERR_INVALID, "%s: '%.80s' is too long", attr->name, *list);
    text_copy(text, length + 1, *list);
    *list = (*list)[length] ? *list + length + 1 : NULL;
    if (attr->words || !strstr(text, "..")) {
        int rc = shape_parse_value(attr, text, &value, err);
        *item = (struct value_range){value, value, 1};
        return rc;
    }
    if (range_parse(text, item, err))
        return error_set(err, ERR_INVALID, "%s: %s", attr->name, err->message);
    if (!attr->alignment)
        return 0;
    /* range_representative must give a power of two, so lower the range's end to one. */
    for (value = OVD_MAX_ALIGN; value > 1 && !range_has(item, value);)
        value /= 2;
    if (range_has(item, value))
        item->max = value;
    return shape_parse_value(attr, shape_format_value(attr, range_representative(item), number),
                             &value, err);
}

static bool is_list(const char *text)
{
    return strchr(text, ',') || strstr(text, "..");
}

const char *shape_find_list(const struct op_attr *attr, char *const *keys, size_t count)
{
    size_t length = strlen(attr->name);

    for (size_t i = 0; i < count; i++) {
        if (strncasecmp(keys[i], attr->name, length) == 0 && keys[i][length] == '=' &&
            is_list(keys[i]))
            return keys[i] + length + 1;
    }
    return NULL;
}

static int parse_list(const struct op_attr *attr, const char *list, int64_t *value,
                      struct error *err)
{
    for (struct value_range item; list;) {
        /* Refuse 4,096, which is meant as one number but would be read as a list of two. */
        if (*value != SHAPE_ANY && list[0] == '0' && isdigit((unsigned char)list[1]))
            return error_set(err, ERR_INVALID,
                             "%s: '%.80s' starts with a zero: write numbers as 4096 or 4_096",
                             attr->name, list);

        int rc = shape_parse_item(attr, &list, &item, err);
        if (rc)
            return rc;
        if (*value == SHAPE_ANY)
            *value = range_representative(&item);
    }
    return 0;
}

static int split_key(const char *key, char name[KEY_NAME_BYTES], const char **value,
                     struct error *err)
{
    const char *equals = strchr(key, '=');

    if (!equals)
        return error_set(err, ERR_INVALID, "'%.80s' is not KEY=VALUE", key);
    snprintf(name, KEY_NAME_BYTES, "%.*s", (int)(equals - key), key);
    *value = equals + 1;
    return 0;
}

static int parse_scalar(struct call *call, const char *name, const char *text, struct error *err)
{
    char *end;
    double value = strtod(text, &end);

    if (end == text || *end)
        return error_set(err, ERR_INVALID, "%s: '%.80s' is not a number", name, text);
    return call_set_scalar(call, name, value, err);
}

/* Parses the value of a `nonzero` attribute: one of its words, or else the scalar's value. */
static int parse_nonzero(const struct op_attr *attr, const char *text, struct call *call,
                         int64_t *value, struct error *err)
{
    struct error not_a_word;

    if (!parse_word(attr, text, value, &not_a_word))
        return 0;

    int rc = parse_scalar(call, attr->name, text, err);
    *value = ovd_scalar(&call->problem, attr->name) != 0;
    return rc;
}

int shape_unknown_key(const struct op *op, const char *name, bool scalars, struct error *err)
{
    char known[256] = "";

    for (int i = 0; i < op->attr_count; i++)
        text_append_item(known, sizeof known, op->attrs[i].name);
    for (int i = 0; scalars && i < op->scalar_count; i++) {
        if (op_attr_index(op, op->scalars[i].name) < 0)
            text_append_item(known, sizeof known, op->scalars[i].name);
    }
    return error_set(err, ERR_INVALID, "%s has no key '%.80s': expected %s", op->name, name, known);
}

/* Keys may name scalars if there is a `call` to put them in. */
static int parse_key(const char *key, struct shape *shape, struct call *call, struct error *err)
{
    const struct op *op = shape->op;
    char name[KEY_NAME_BYTES];
    const char *text;
    int rc = split_key(key, name, &text, err);

    if (rc)
        return rc;

    int index = op_attr_index(op, name);
    if (index < 0 && call && op_scalar_index(op, name) >= 0)
        return parse_scalar(call, name, text, err);
    if (index < 0)
        return shape_unknown_key(op, name, call != NULL, err);
    if (shape->values[index] != SHAPE_ANY)
        return error_set(err, ERR_INVALID, "key '%s' is given twice", name);
    if (call && is_list(text))
        return parse_list(&op->attrs[index], text, &shape->values[index], err);
    if (call && op->attrs[index].nonzero)
        return parse_nonzero(&op->attrs[index], text, call, &shape->values[index], err);
    return shape_parse_value(&op->attrs[index], text, &shape->values[index], err);
}

static int parse_keys(const struct op *op, char *const *keys, size_t count, struct shape *shape,
                      struct call *call, struct error *err)
{
    int rc = 0;

    assert(op->attr_count <= OP_MAX_ATTRS);
    shape->op = op;
    for (int i = 0; i < OP_MAX_ATTRS; i++)
        shape->values[i] = SHAPE_ANY;
    for (size_t i = 0; !rc && i < count; i++)
        rc = parse_key(keys[i], shape, call, err);
    return rc;
}

int shape_parse_pattern(const struct op *op, char *const *keys, size_t count, struct shape *pattern,
                        struct error *err)
{
    return parse_keys(op, keys, count, pattern, NULL, err);
}

int shape_parse_keys(const struct op *op, char *const *keys, size_t count, struct shape *pattern,
                     struct call *call, struct error *err)
{
    call_init(call, op);
    return parse_keys(op, keys, count, pattern, call, err);
}

static int apply_default(struct shape *shape, int index, struct error *err)
{
    const struct op_attr *attrs = shape->op->attrs;
    const char *text = attrs[index].fallback;
    int source = op_attr_source(shape->op, index);
    char copied[SHAPE_VALUE_BYTES];

    if (source >= 0)
        text = shape_format_value(&attrs[source], shape->values[source], copied);
    return shape_parse_value(&attrs[index], text, &shape->values[index], err);
}

int shape_fill_defaults(struct shape *shape, struct error *err)
{
    int rc = 0;

    for (int i = 0; !rc && i < shape->op->attr_count; i++) {
        if (shape->values[i] == SHAPE_ANY && shape->op->attrs[i].fallback)
            rc = apply_default(shape, i, err);
    }
    return rc;
}

int shape_make_call(const struct shape *shape, struct call *call, struct error *err)
{
    int rc = shape->op->example(shape->values, call, err);

    return rc ? rc : call_check(call, err);
}

int shape_example(const struct op *op, char *const *keys, size_t count, struct call *call,
                  struct error *err)
{
    struct shape shape;
    int rc = shape_parse_keys(op, keys, count, &shape, call, err);

    if (!rc)
        rc = shape_fill_defaults(&shape, err);
    return rc ? rc : shape_make_call(&shape, call, err);
}

struct key_list {
    char text[SHAPE_TEXT_BYTES], *keys[SHAPE_TEXT_BYTES / 2];
    size_t count;
};

static int split_text(const char *text, struct key_list *list, struct error *err)
{
    char *rest = list->text;

    if (strlen(text) >= sizeof list->text)
        return error_set(err, ERR_LIMIT, "the keys are longer than %zu bytes",
                         sizeof list->text - 1);
    text_copy(list->text, sizeof list->text, text);
    list->count = 0;
    for (char *key; (key = strtok_r(rest, " ", &rest));)
        list->keys[list->count++] = key;
    return 0;
}

int shape_example_text(const struct op *op, const char *keys, struct call *call, struct error *err)
{
    struct key_list list;
    int rc = split_text(keys, &list, err);

    return rc ? rc : shape_example(op, list.keys, list.count, call, err);
}

int shape_pattern_text(const struct op *op, const char *keys, struct shape *pattern,
                       struct error *err)
{
    struct key_list list;
    int rc = split_text(keys, &list, err);

    return rc ? rc : shape_parse_pattern(op, list.keys, list.count, pattern, err);
}

struct shape shape_of(const struct call *call)
{
    struct shape shape = {.op = call->op};

    call->op->describe(&call->problem, shape.values);
    return shape;
}

bool shape_has_class(const struct shape *shape)
{
    for (int i = 0; i < shape->op->attr_count; i++) {
        if (shape->values[i] == SHAPE_ANY)
            return false;
    }
    return shape->values[shape->op->token_attr(shape->values)] <= SHAPE_MAX_TOKENS;
}

struct shape shape_class(const struct shape *shape)
{
    struct shape rounded = *shape;
    int64_t *tokens = &rounded.values[shape->op->token_attr(shape->values)];

    if (*tokens > 1)
        *tokens = INT64_C(1) << (64 - __builtin_clzll((uint64_t)*tokens - 1));
    return rounded;
}

struct value_range shape_class_counts(const struct shape *shape)
{
    int64_t top = shape_class(shape).values[shape->op->token_attr(shape->values)];

    return (struct value_range){top ? top / 2 + 1 : 0, top, 1};
}

/* `counts`, unless it is NULL, takes the place of the token count. */
static char *format_keys(const struct shape *shape, const char *counts, char out[SHAPE_TEXT_BYTES])
{
    int tokens = counts ? shape->op->token_attr(shape->values) : -1;
    char value[SHAPE_VALUE_BYTES];

    *out = '\0';
    for (int i = 0; i < shape->op->attr_count; i++) {
        const struct op_attr *attr = &shape->op->attrs[i];
        if (shape->values[i] != SHAPE_ANY)
            text_append(out, SHAPE_TEXT_BYTES, "%s%s=%s", *out ? " " : "", attr->name,
                        i == tokens ? counts : shape_format_value(attr, shape->values[i], value));
    }
    return out;
}

char *shape_format(const struct shape *shape, char out[SHAPE_TEXT_BYTES])
{
    return format_keys(shape, NULL, out);
}

char *shape_format_class(const struct shape *shape, char out[SHAPE_TEXT_BYTES])
{
    char range[RANGE_TEXT_BYTES];

    if (!shape_has_class(shape))
        return shape_format(shape, out);

    struct value_range counts = shape_class_counts(shape);
    return format_keys(shape, range_format(&counts, range), out);
}

char *shape_format_with_class(const struct shape *shape, char out[SHAPE_TEXT_BYTES])
{
    char range[RANGE_TEXT_BYTES], list[SHAPE_VALUE_BYTES + RANGE_TEXT_BYTES];

    if (!shape_has_class(shape))
        return shape_format(shape, out);

    struct value_range counts = shape_class_counts(shape);
    int64_t own = shape->values[shape->op->token_attr(shape->values)];
    snprintf(list, sizeof list, "%" PRId64 ",%s", own, range_format(&counts, range));
    return format_keys(shape, own == counts.max ? range : list, out);
}

char *shape_format_class_text(const char *keys, char out[SHAPE_TEXT_BYTES])
{
    struct error ignored;
    struct shape class;

    for (const struct op *const *op = op_table; *op; op++) {
        if (!shape_pattern_text(*op, keys, &class, &ignored) && shape_has_class(&class))
            return shape_format_class(&class, out);
    }
    if (!shape_pattern_text(&guard_op_any, keys, &class, &ignored) && shape_has_class(&class))
        return shape_format_class(&class, out);
    return text_copy_clean(out, SHAPE_TEXT_BYTES, keys);
}
