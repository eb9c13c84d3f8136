#include "daemon/store/activity.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "base/array.h"
#include "base/text.h"
#include "daemon/store/class_text.h"
#include "kernels/contract/guard_op.h"
#include "proto/frame.h"

static size_t value_bytes(const struct shape *shape)
{
    return (size_t)shape->op->attr_count * sizeof *shape->values;
}

static uint64_t hash_of(const struct shape *class)
{
    static const unsigned char KEY[crypto_shorthash_KEYBYTES];
    uint64_t hash;

    crypto_shorthash((unsigned char *)&hash, (const unsigned char *)class->values,
                     value_bytes(class), KEY);
    /* Guards all have the same attributes, so many may have equal values. */
    return hash * ((uintptr_t) class->op | 1);
}

/* Stored shapes are found by these ids: to change how they are made is to change the format. */
static void make_id(const struct shape *shape, char id[STORE_ID_BYTES])
{
    char class[SHAPE_TEXT_BYTES];

    digest_texts((const char *[]){shape->op->name, class_text_format(shape, class), NULL}, id,
                 STORE_ID_BYTES);
}

static struct activity_row *row_of(const struct lru_item *item)
{
    return item ? CONTAINER_OF(item, struct activity_row, item) : NULL;
}

static bool matches(const struct lru_item *item, const void *key)
{
    const struct shape *held = &CONTAINER_OF(item, struct activity_row, item)->class, *class = key;

    return held->op == class->op && memcmp(held->values, class->values, value_bytes(class)) == 0;
}

struct activity_row *activity_find(struct activity *activity, const struct shape *shape)
{
    struct shape class = shape_class(shape);

    return row_of(lru_table_find(&activity->rows, hash_of(&class), matches, &class));
}

struct activity_row *activity_next(const struct activity *activity, const struct activity_row *row)
{
    return row_of(row ? lru_table_older(&row->item) : lru_table_newest(&activity->rows));
}

bool activity_has_op(const struct activity *activity, const char *name)
{
    const struct activity_row *row = activity_next(activity, NULL);

    while (row && strcmp(row->class.op->name, name) != 0)
        row = activity_next(activity, row);
    return row;
}

static void free_row(struct activity *activity, struct activity_row *row)
{
    lru_table_remove(&activity->rows, &row->item);
    free(row->overrides);
    free(row);
}

static void forget_oldest(struct activity *activity)
{
    struct activity_row *row =
        CONTAINER_OF(lru_table_oldest(&activity->rows), struct activity_row, item);

    store_remove(activity->store, row->id, false);
    free_row(activity, row);
}

static struct activity_row *append(struct activity *activity, const struct shape *shape)
{
    struct activity_row *row = alloc_zeroed(1, sizeof *row);

    if (activity->rows.count == ACTIVITY_MAX_ROWS)
        forget_oldest(activity);
    make_id(shape, row->id);
    row->class = shape_class(shape);
    row->example = *shape;
    lru_table_add_oldest(&activity->rows, &row->item, hash_of(&row->class));
    return row;
}

static void save(struct activity *activity, const struct activity_row *row, int64_t seen)
{
    Ovd__KnownShape known = OVD__KNOWN_SHAPE__INIT;
    char keys[SHAPE_TEXT_BYTES];

    known.op = (char *)row->example.op->name;
    known.keys = shape_format(&row->example, keys);
    known.seen = seen;
    store_put(activity->store, row->id, &known.base, false);
}

bool activity_add(struct activity *activity, const struct shape *shape)
{
    if (activity->rows.count == ACTIVITY_MAX_ROWS)
        return false;
    save(activity, append(activity, shape), 0);
    return true;
}

static void add_usage(struct activity_totals *totals, const struct activity_usage *usage)
{
    totals->calls += usage->calls;
    totals->overridden += *usage->class_id ? usage->calls : 0;
    totals->leased += usage->in_client && !usage->isolated && *usage->class_id ? usage->calls : 0;
    totals->declined += usage->in_client && !*usage->class_id ? usage->calls : 0;
    totals->kernel_us += usage->kernel_us;
}

struct activity_override *activity_find_override(const struct activity_row *row, const char *name)
{
    for (size_t i = 0; i < row->override_count; i++) {
        if (strcmp(row->overrides[i].name, name) == 0)
            return &row->overrides[i];
    }
    return NULL;
}

/* A client's ledger can name anything, so the count is bounded. */
static void credit_override(struct activity_row *row, const struct activity_usage *usage)
{
    struct activity_override *served = activity_find_override(row, usage->served_by);

    if (!served && row->override_count < ACTIVITY_MAX_OVERRIDES) {
        row->overrides = alloc_resize(row->overrides, row->override_count + 1, sizeof *served);
        served = memset(&row->overrides[row->override_count++], 0, sizeof *served);
        text_copy(served->name, sizeof served->name, usage->served_by);
    }
    if (served) {
        served->calls += usage->calls;
        served->seen = row->seen;
    }
}

static struct activity_op *find_op(struct activity *activity, const struct op *op)
{
    size_t last = op_index(NULL) + ACTIVITY_MAX_GUARDS, at = 0;

    while (at < activity->op_count && at < last && activity->ops[at].name != op->name)
        at++;
    if (at == activity->op_count)
        activity->ops[activity->op_count++].name = at == last ? ACTIVITY_OTHER_GUARDS : op->name;
    return &activity->ops[at];
}

struct activity_row *activity_record(struct activity *activity, const struct shape *shape,
                                     const struct activity_usage *usage)
{
    struct activity_row *row = activity_find(activity, shape);

    if (!row)
        row = append(activity, shape);
    if (!row->seen)
        save(activity, row, time(NULL));
    lru_table_touch(&activity->rows, &row->item);
    add_usage(&row->totals, usage);
    if (!row->op)
        row->op = find_op(activity, shape->op);
    add_usage(&row->op->totals, usage);
    row->seen = time(NULL);
    if (*usage->class_id)
        credit_override(row, usage);
    /* Calls in a client are counted late, so they must not overwrite a newer decision. */
    if (usage->in_client && *row->served_by)
        return row;
    text_copy(row->served_by, sizeof row->served_by, usage->served_by);
    text_copy(row->reason, sizeof row->reason, usage->reason);
    text_copy(row->class_id, sizeof row->class_id, usage->class_id);
    return row;
}

/* The caller frees it. It points into the row. */
static Ovd__ShapeActivity *describe(struct activity_row *row, struct store *proofs)
{
    struct {
        Ovd__ShapeActivity message; /* first, so that freeing it frees the texts too */
        char class[SHAPE_TEXT_BYTES], example[SHAPE_TEXT_BYTES];
    } *out = alloc_zeroed(1, sizeof *out);
    Ovd__ShapeActivity *message = &out->message;
    Ovd__Proof *proof = proofs && *row->class_id ? store_get(proofs, row->class_id) : NULL;

    ovd__shape_activity__init(message);
    message->op = (char *)row->class.op->name;
    message->shape_class = shape_format(&row->class, out->class);
    message->example = shape_format(&row->example, out->example);
    message->served_by = row->served_by;
    message->reason = row->reason;
    message->pending = (char *)(row->pending ? row->pending : "");
    message->calls = row->totals.calls;
    message->overridden = row->totals.overridden;
    message->leased = row->totals.leased;
    message->declined = row->totals.declined;
    message->kernel_us = row->totals.kernel_us;
    message->seen = row->seen;
    message->speedup = proof && proof->kernel_us > 0 ? proof->reference_us / proof->kernel_us : 0;
    frame_free(proof);
    return message;
}

Ovd__Activity activity_list(const struct activity *activity, struct store *proofs)
{
    Ovd__Activity list = OVD__ACTIVITY__INIT;
    struct activity_row *row = NULL;

    list.shapes = alloc_zeroed(activity->rows.count, sizeof(Ovd__ShapeActivity *));
    while ((row = activity_next(activity, row)))
        list.shapes[list.n_shapes++] = describe(row, proofs);
    return list;
}

void activity_free_list(Ovd__Activity *list)
{
    for (size_t i = 0; i < list->n_shapes; i++)
        free(list->shapes[i]);
    free(list->shapes);
}

int activity_parse(const Ovd__KnownShape *known, struct shape *shape, struct error *err)
{
    const struct op *op;
    struct call call;

    if (guard_op_find_or_native(known->op, &op, err) ||
        shape_pattern_text(op, known->keys, shape, err))
        return err->code;
    if (shape_has_class(shape))
        return 0;
    if (op_is_guard(op))
        return error_set(err, ERR_INVALID, "unknown op '%s': a guard's shape needs all of its keys",
                         op->name);
    if (shape_example_text(op, known->keys, &call, err))
        return err->code;
    *shape = shape_of(&call);
    return shape_has_class(shape) ? 0 : error_set(err, ERR_LIMIT, "the shape has too many tokens");
}

struct stored {
    struct shape shape;
    int64_t seen;
};

static int latest_first(const void *a, const void *b)
{
    int64_t first = ((const struct stored *)a)->seen, second = ((const struct stored *)b)->seen;

    return (first < second) - (first > second);
}

void activity_init(struct activity *activity)
{
    struct stored *stored = alloc_zeroed(ACTIVITY_MAX_ROWS, sizeof *stored);
    char id[STORE_ID_BYTES] = "";
    struct error ignored;
    size_t count = 0;

    lru_table_init(&activity->rows);
    activity->ops = alloc_zeroed(op_index(NULL) + ACTIVITY_MAX_GUARDS + 1, sizeof *activity->ops);
    for (const struct op *const *op = op_table; *op; op++)
        find_op(activity, *op);
    while (count < ACTIVITY_MAX_ROWS && store_next_id(activity->store, id)) {
        Ovd__KnownShape *known = store_get(activity->store, id);

        /* A shape that only a later release can parse is skipped, and stays in the store. */
        if (known && !activity_parse(known, &stored[count].shape, &ignored))
            stored[count++].seen = known->seen;
        frame_free(known);
    }
    qsort(stored, count, sizeof *stored, latest_first);
    for (size_t i = 0; i < count; i++) {
        if (!activity_find(activity, &stored[i].shape))
            append(activity, &stored[i].shape);
    }
    free(stored);
}

void activity_clear(struct activity *activity)
{
    for (struct activity_row *row; (row = activity_next(activity, NULL));)
        free_row(activity, row);
    free(activity->ops);
}
