#include "client/ovctl/files/expand.h"

#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"

/* The current item in one key's list of values. */
struct cursor {
    const char *list, *rest; /* `list` is NULL for a key that has one value, or is left out */
    struct value_range item;
};

struct expansion {
    struct shape given;
    struct call scalars;
    struct cursor cursors[OP_MAX_ATTRS];
    struct shape *shapes;
    size_t count, tried;
};

static bool has_class(const struct expansion *expansion, const struct shape *shape)
{
    struct shape class = shape_class(shape);

    for (size_t i = 0; i < expansion->count; i++) {
        struct shape other = shape_class(&expansion->shapes[i]);
        if (memcmp(other.values, class.values, sizeof class.values) == 0)
            return true;
    }
    return false;
}

static int add(struct expansion *expansion, const struct shape *shape, bool known,
               struct error *err)
{
    if (++expansion->tried > EXPAND_MAX_SHAPES)
        return error_set(err, ERR_LIMIT, "the keys stand for more than %d shapes",
                         EXPAND_MAX_SHAPES);
    if (!known) {
        expansion->shapes =
            alloc_resize(expansion->shapes, expansion->count + 1, sizeof *expansion->shapes);
        expansion->shapes[expansion->count++] = *shape;
    }
    return 0;
}

static int add_combination(struct expansion *expansion, struct error *err)
{
    struct shape shape = expansion->given;
    int rc;

    for (int i = 0; i < shape.op->attr_count; i++) {
        if (expansion->cursors[i].list)
            shape.values[i] = range_representative(&expansion->cursors[i].item);
    }
    if ((rc = shape_fill_defaults(&shape, err)))
        return rc;

    int tokens = shape.op->token_attr(shape.values);
    struct value_range counts = expansion->cursors[tokens].item;
    if (shape.values[tokens] > SHAPE_MAX_TOKENS)
        return error_set(err, ERR_LIMIT, "the shape has too many tokens");
    if (counts.min == counts.max || !shape.values[tokens] || counts.max == INT64_MAX)
        return add(expansion, &shape, false, err);
    for (int64_t top = 1; !rc; top *= 2) {
        struct value_range part = {counts.min, top < counts.max ? top : counts.max,
                                   counts.multiple_of};

        shape.values[tokens] = range_last(&part);
        if (shape.values[tokens] > top / 2 && range_has(&part, shape.values[tokens]))
            rc = add(expansion, &shape, has_class(expansion, &shape), err);
        if (top >= range_last(&counts))
            break;
    }
    return rc;
}

/* Moves a cursor to its next item. After the last, it goes back to the first and returns false. */
static bool advance(struct cursor *cursor, const struct op_attr *attr)
{
    bool has_more = cursor->rest != NULL;
    struct error already_checked;

    if (!has_more)
        cursor->rest = cursor->list;
    if (cursor->rest)
        shape_parse_item(attr, &cursor->rest, &cursor->item, &already_checked);
    return has_more;
}

int expand_calls(const struct op *op, char *const *keys, size_t key_count, struct call **calls,
                 size_t *count, struct error *err)
{
    struct expansion expansion = {0};
    int rc = shape_parse_keys(op, keys, key_count, &expansion.given, &expansion.scalars, err);

    for (int i = 0; !rc && i < op->attr_count; i++) {
        expansion.cursors[i].list = shape_find_list(&op->attrs[i], keys, key_count);
        advance(&expansion.cursors[i], &op->attrs[i]);
    }
    for (int i = 0; !rc && i < op->attr_count;) {
        rc = add_combination(&expansion, err);
        for (i = 0; i < op->attr_count && !advance(&expansion.cursors[i], &op->attrs[i]);)
            i++;
    }
    *calls = alloc_zeroed(expansion.count, sizeof **calls);
    *count = expansion.count;
    for (size_t i = 0; !rc && i < expansion.count; i++) {
        (*calls)[i] = expansion.scalars;
        rc = shape_make_call(&expansion.shapes[i], &(*calls)[i], err);
    }
    free(expansion.shapes);
    return rc;
}

int expand_keys(const struct op *op, char *const *keys, size_t key_count, struct shape **shapes,
                size_t *count, struct error *err)
{
    struct call *calls;
    int rc = expand_calls(op, keys, key_count, &calls, count, err);

    *shapes = alloc_zeroed(*count, sizeof **shapes);
    for (size_t i = 0; !rc && i < *count; i++)
        (*shapes)[i] = shape_of(&calls[i]);
    free(calls);
    return rc;
}
