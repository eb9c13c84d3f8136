#include "daemon/denials/denial_index.h"

#include <search.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "base/array.h"
#include "base/text.h"
#include "proto/frame.h"
#include "proto/reason.h"

/* Field numbers of Denial, in ovd.proto. */
enum {
    FIELD_OVERRIDE = 3,
    FIELD_REASON = 6,
    FIELD_EXPIRES = 10,
    FIELD_LIVE = 21,
    FIELD_SOURCE = 26,
    FIELD_GUARD = 29
};

struct skimmed {
    struct denial_tally key;
    bool needs_unpacking;
};

static uint64_t read_varint(const uint8_t **at, const uint8_t *end)
{
    uint64_t value = 0;

    for (unsigned shift = 0; *at < end && shift < 64; shift += 7) {
        value |= (uint64_t)(**at & 0x7f) << shift;
        if (*(*at)++ < 0x80)
            break;
    }
    return value;
}

static void copy_field(char *out, size_t size, const uint8_t *text, size_t length)
{
    length = length < size ? length : size - 1;
    memcpy(out, text, length);
    out[length] = '\0';
}

/*
 * Reads what a tally needs from a packed Denial. This relies on each of its fields being a varint,
 * or a varint length followed by that many bytes.
 */
static struct skimmed skim(const uint8_t *at, size_t size)
{
    const uint8_t *end = at + size;
    struct skimmed skimmed = {0};

    while (at < end) {
        uint64_t tag = read_varint(&at, end), value = read_varint(&at, end), field = tag >> 3;

        skimmed.needs_unpacking |= value && (field == FIELD_EXPIRES || field == FIELD_LIVE ||
                                             field == FIELD_SOURCE || field == FIELD_GUARD);
        if ((tag & 7) != PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED)
            continue;
        if (value > (uint64_t)(end - at))
            break;
        if (field == FIELD_OVERRIDE)
            copy_field(skimmed.key.override, sizeof skimmed.key.override, at, value);
        else if (field == FIELD_REASON)
            copy_field(skimmed.key.reason, sizeof skimmed.key.reason, at, value);
        at += value;
    }
    return skimmed;
}

void denial_index_read_override(const uint8_t *packed, size_t size, char name[OVERRIDE_NAME_BYTES])
{
    memcpy(name, skim(packed, size).key.override, OVERRIDE_NAME_BYTES);
}

static bool same_key(const struct denial_tally *a, const struct denial_tally *b)
{
    return a->from_policy == b->from_policy && strcmp(a->reason, b->reason) == 0 &&
           strcmp(a->override, b->override) == 0;
}

static size_t find_tally(struct denial_index *index, const struct denial_tally *key)
{
    static const struct denial_tally REST = {DENIAL_TALLY_REST, DENIAL_TALLY_REST};
    size_t at = index->last_tally;

    if (at < index->tally_count && same_key(&index->tallies[at], key))
        return at;
    at = 0;
    while (at < index->tally_count && at < DENIAL_INDEX_MAX_TALLIES &&
           !same_key(&index->tallies[at], key))
        at++;
    if (at == index->tally_count) {
        index->tallies = alloc_resize(index->tallies, ++index->tally_count, sizeof *key);
        index->tallies[at] = at < DENIAL_INDEX_MAX_TALLIES ? *key : REST;
    }
    return index->last_tally = at;
}

static size_t tally_of(struct denial_index *index, const Ovd__Denial *denial)
{
    struct denial_tally key = {.from_policy = *denial->source};

    text_copy(key.override, sizeof key.override, denial->override);
    text_copy(key.reason, sizeof key.reason, denial->reason);
    return find_tally(index, &key);
}

bool denial_index_has_override(const struct denial_index *index, const char *override)
{
    for (size_t i = 0; i < index->tally_count; i++) {
        if (index->tallies[i].in_force && strcmp(index->tallies[i].override, override) == 0)
            return true;
    }
    return false;
}

void denial_index_expect(struct denial_index *index, const char *override)
{
    static const char *const REASONS[] = {REASONS_OF_DENIALS};
    struct denial_tally key = {.reason = REASON_OPERATOR, .from_policy = true};

    text_copy(key.override, sizeof key.override, override);
    find_tally(index, &key);
    key.from_policy = false;
    for (size_t i = 0; i < ARRAY_COUNT(REASONS); i++) {
        text_copy(key.reason, sizeof key.reason, REASONS[i]);
        find_tally(index, &key);
    }
}

void denial_index_code_key(const char *code_hash, const char *model, const struct shape *shape,
                           char key[DIGEST_TEXT_BYTES])
{
    char class[SHAPE_TEXT_BYTES];

    digest_texts(
        (const char *[]){code_hash, model, shape ? class_text_format(shape, class) : "*", NULL},
        key, DIGEST_TEXT_BYTES);
}

static void note_code(struct indexed_denial *entry, const Ovd__Denial *denial)
{
    struct shape shape;

    if (strcmp(denial->scope, "class") != 0)
        denial_index_code_key(denial->code_hash, denial->device_model, NULL, entry->code_key);
    else if (denial_shape(denial, &shape) && shape_has_class(&shape))
        denial_index_code_key(denial->code_hash, denial->device_model, &shape, entry->code_key);
}

/* An indexed_denial begins with its id, so this compares entries and bare ids alike. */
static int by_id(const void *a, const void *b)
{
    return strcmp(a, b);
}

static void add_guard(struct denial_index *index, const Ovd__Denial *denial)
{
    struct guard_entry entry = {
        .user = denial->guard->uid,
        .bytes = strlen(denial->script),
        .created = denial->created,
        .is_minor = denial->expires || denial_is_waivable(denial->reason),
    };

    text_copy(entry.name, sizeof entry.name, denial->override);
    guard_index_put(&index->guards, denial->id, &entry);
}

struct denial_tally *denial_index_add(struct denial_index *index, const Ovd__Denial *denial,
                                      const struct clock_reading *now)
{
    size_t tally = tally_of(index, denial);
    bool in_force = denial_in_force(denial, now);
    bool live = denial->live && !denial->guard;

    index->tallies[tally].in_force += in_force;
    if (denial->guard)
        add_guard(index, denial);
    if (!denial->expires && !live && !*denial->source)
        return &index->tallies[tally];

    struct indexed_denial *entry = alloc_zeroed(1, sizeof *entry);
    *entry = (struct indexed_denial){.tally = tally,
                                     .expires = denial->expires,
                                     .uptime_end = denial_uptime_end(denial, now),
                                     .in_force = in_force,
                                     .live = live,
                                     .from_policy = *denial->source};
    text_copy(entry->id, sizeof entry->id, denial->id);
    if (!tsearch(entry, &index->by_id, by_id))
        abort();
    if (entry->expires) {
        LIST_INSERT_HEAD(&index->timed, entry, timed_link);
        index->uptime_until = 0;
    }
    if (entry->live)
        LIST_INSERT_HEAD(&index->live, entry, live_link);
    if (entry->from_policy)
        LIST_INSERT_HEAD(&index->from_policy, entry, policy_link);
    if (entry->live && *denial->code_hash)
        note_code(entry, denial);
    return &index->tallies[tally];
}

void denial_index_add_packed(struct denial_index *index, const uint8_t *packed, size_t size,
                             const struct clock_reading *now)
{
    struct skimmed skimmed = skim(packed, size);
    Ovd__Denial *denial = skimmed.needs_unpacking ? ovd__denial__unpack(NULL, size, packed) : NULL;

    if (denial) {
        denial_index_add(index, denial, now);
    } else {
        size_t tally = find_tally(index, &skimmed.key);
        index->tallies[tally].in_force++;
    }
    frame_free(denial);
}

void denial_index_remove(struct denial_index *index, const Ovd__Denial *denial)
{
    if (!denial)
        return;

    struct indexed_denial **found = tfind(denial->id, &index->by_id, by_id);
    struct indexed_denial *entry = found ? *found : NULL;
    size_t tally = tally_of(index, denial);

    index->tallies[tally].in_force -= !entry || entry->in_force;
    guard_index_remove(&index->guards, denial->id);
    if (!entry)
        return;
    tdelete(entry, &index->by_id, by_id);
    if (entry->expires)
        LIST_REMOVE(entry, timed_link);
    if (entry->live)
        LIST_REMOVE(entry, live_link);
    if (entry->from_policy)
        LIST_REMOVE(entry, policy_link);
    free(entry);
}

/* Shrinks the span of time in which no timed denial changes state, to allow for `entry`. */
static void narrow_window(struct denial_index *index, const struct indexed_denial *entry,
                          const struct clock_reading *now)
{
    if (entry->expires <= now->date && entry->expires > index->date_from)
        index->date_from = entry->expires;
    if (entry->expires > now->date && entry->expires < index->date_until)
        index->date_until = entry->expires;
    if (entry->uptime_end > now->uptime && entry->uptime_end < index->uptime_until)
        index->uptime_until = entry->uptime_end;
}

bool denial_index_follow_clock(struct denial_index *index, const struct clock_reading *now,
                               void (*changed)(void *context, const struct indexed_denial *denial),
                               void *context)
{
    struct indexed_denial *entry;
    bool any = false;

    if (index->date_from <= now->date && now->date < index->date_until &&
        now->uptime < index->uptime_until)
        return false;
    index->date_from = INT64_MIN;
    index->date_until = index->uptime_until = INT64_MAX;
    LIST_FOREACH (entry, &index->timed, timed_link) {
        narrow_window(index, entry, now);
        if (entry->in_force == (entry->expires > now->date || entry->uptime_end > now->uptime))
            continue;
        entry->in_force = !entry->in_force;
        index->tallies[entry->tally].in_force += entry->in_force ? 1 : -1;
        changed(context, entry);
        any = true;
    }
    return any;
}
