#include "daemon/dispatch/guard_search.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "base/array.h"
#include "daemon/dispatch/denials.h"
#include "daemon/dispatch/guard_backoffs.h"
#include "daemon/dispatch/guard_proofs.h"
#include "daemon/dispatch/guard_turns.h"
#include "proto/frame.h"

struct match {
    struct guard_call call;
    int64_t date;
};

struct matches {
    const struct guard_search *search;
    struct match *list;
    size_t count;
};

/* If the pattern lacks the shape's token count, moves that to one of its class that it has. */
static void choose_tokens(const struct guard_search *search, struct shape *shape)
{
    struct value_range counts = shape_class_counts(shape);
    int64_t choices[] = {shape->values[GUARD_M], search->asked.shape.values[GUARD_M], counts.max,
                         counts.min};

    for (size_t i = 0; i < ARRAY_COUNT(choices); i++) {
        if (range_has(&counts, choices[i]) &&
            values_accept(&search->pattern.attrs[GUARD_M], choices[i])) {
            shape->values[GUARD_M] = choices[i];
            return;
        }
    }
}

static void add(struct matches *matches, struct shape shape, const char *model,
                const char *identity, int64_t date)
{
    const struct guard_search *search = matches->search;
    size_t count = matches->count;

    if (strcmp(model, search->asked.device->model) != 0 || !shape_has_class(&shape) ||
        pattern_covers(&search->pattern, &shape) == COVERS_NONE)
        return;
    choose_tokens(search, &shape);
    /* The array is full whenever its count is a power of two. */
    if ((count & (count - 1)) == 0)
        matches->list = alloc_resize(matches->list, count ? 2 * count : 1, sizeof *matches->list);
    matches->list[matches->count++] = (struct match){
        guard_call_make(&shape, search->asked.device, search->asked.user, identity), date};
}

static void add_call(struct matches *matches, const struct guard_call *call, int64_t date)
{
    if (call->user == matches->search->asked.user)
        add(matches, call->shape, call->device->model, call->identity, date);
}

/* The next record of the asked guard and user from *position on, or NULL. The caller frees it. */
static void *next_record(const struct matches *matches, const struct guard_index *index,
                         struct store *store, size_t *position)
{
    const struct guard_call *asked = &matches->search->asked;
    struct guard_entry entry;
    void *record = NULL;

    for (const char *id; !record && (id = guard_index_at(index, *position, &entry)); ++*position) {
        if (entry.user == asked->user && strcmp(entry.name, asked->override.name) == 0)
            record = store_get(store, id);
    }
    return record;
}

static void add_proofs(struct dispatcher *dispatcher, struct matches *matches)
{
    const struct guard_index *index = guard_proofs_index(dispatcher);
    struct error ignored;
    struct shape shape;
    Ovd__Proof *proof;

    for (size_t position = 0; (proof = next_record(matches, index, dispatcher->proofs, &position));
         frame_free(proof)) {
        if (proof->guard && proof->n_tokens &&
            !shape_pattern_text(matches->search->pattern.op, proof->shape_class, &shape,
                                &ignored)) {
            shape.values[GUARD_M] = proof->tokens[0];
            add(matches, shape, proof->device_model, proof->guard->identity, proof->created);
        }
    }
}

/* A denial of the whole kernel covers the asked keys, whichever shape it was made for. */
static void take_asked_values(const struct shape *asked, struct shape *shape)
{
    for (int i = 0; i < GUARD_ATTR_COUNT; i++) {
        if (asked->values[i] != SHAPE_ANY)
            shape->values[i] = asked->values[i];
    }
}

static void add_denials(struct denylist *list, struct matches *matches)
{
    Ovd__Denial *denial;
    struct shape shape;

    for (size_t position = 0;
         (denial = next_record(matches, &list->index.guards, list->store, &position));
         frame_free(denial)) {
        if (!denial_in_force(denial, &list->now) || !denial_shape(denial, &shape))
            continue;
        if (strcmp(denial->scope, "class") != 0)
            take_asked_values(&matches->search->asked.shape, &shape);
        add(matches, shape, denial->device_model, denial->guard->identity, denial->created);
    }
}

static int newest_first(const void *a, const void *b)
{
    const struct match *first = a, *second = b;

    if (first->date != second->date)
        return first->date > second->date ? -1 : 1;
    return strcmp(first->call.class_id, second->call.class_id);
}

static bool has_class(const struct guard_call *calls, size_t count, const char *class_id)
{
    for (size_t i = 0; i < count; i++) {
        if (strcmp(calls[i].class_id, class_id) == 0)
            return true;
    }
    return false;
}

size_t guard_search_run(struct dispatcher *dispatcher, const struct guard_search *search,
                        struct guard_call calls[GUARD_SEARCH_MAX_CLASSES])
{
    struct denylist *list = denials_now(dispatcher);
    struct matches matches = {search};
    const struct guard_backoff *backoff;
    const struct guard_turn *turn;
    size_t count = 0;

    TAILQ_FOREACH (turn, &dispatcher->guard_turns.all, link)
        add_call(&matches, &turn->call, INT64_MAX);
    TAILQ_FOREACH (backoff, &dispatcher->guard_backoffs, link)
        add_call(&matches, &backoff->call, backoff->created);
    add_proofs(dispatcher, &matches);
    add_denials(list, &matches);
    if (matches.count)
        qsort(matches.list, matches.count, sizeof *matches.list, newest_first);
    for (size_t i = 0; i < matches.count && count < GUARD_SEARCH_MAX_CLASSES; i++) {
        if (!has_class(calls, count, matches.list[i].call.class_id))
            calls[count++] = matches.list[i].call;
    }
    free(matches.list);
    return count;
}
