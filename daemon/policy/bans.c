#include "daemon/policy/bans.h"

#include <stdlib.h>
#include <strings.h>
#include <time.h>

#include "base/alloc.h"
#include "base/array.h"
#include "base/text.h"
#include "base/units.h"
#include "daemon/policy/pattern.h"
#include "daemon/registry/manifest.h"
#include "kernels/contract/guard_name.h"
#include "proto/reason.h"

/* The keys of an entry. KEY_TIME is `expires` or `before`. Only a lift has KEY_REASON. */
enum { KEY_OVERRIDE, KEY_MATCH, KEY_NOTE, KEY_TIME, KEY_REASON, KEY_COUNT };

struct reader {
    const struct document *doc;
    const struct registry *registry;
    int (*read_entry)(const struct reader *reader, const struct field *entry, struct ban *ban);
};

const struct op_filter *bans_pattern(const struct ban *ban)
{
    return ban->op ? matcher_filter(&ban->matcher, ban->op) : &ban->matcher.filters[0];
}

bool bans_resembles_override(const struct registry *registry, const char *name)
{
    const char *dot = strrchr(name, '.');

    for (size_t i = 0; i < registry->count; i++) {
        if (guard_name_is_near(name, registry->overrides[i]->name))
            return true;
    }
    for (enum backend backend = 0; dot && backend < BACKEND_COUNT; backend++) {
        if (strcasecmp(dot + 1, backend_name(backend)) == 0)
            return true;
    }
    return guard_name_resembles_op(name);
}

static int read_time(const struct document *doc, const struct field *field, int64_t *seconds)
{
    const char *text;

    if (fields_text(doc, field, &text))
        return ERR_INVALID;
    return units_parse_date(text, seconds, doc->err) ? fields_fail(doc, field) : 0;
}

static int read_guard(const struct reader *reader, const struct field *field, const char *text,
                      struct ban *ban)
{
    const struct document *doc = reader->doc;
    const char *name = guard_name_bare(text);

    if (guard_op_find(name, &ban->op, doc->err))
        return fields_fail(doc, field);
    if (!matcher_accepts_op(&ban->matcher, ban->op))
        return document_fail(doc, field->value, "override: this entry never matches the guard '%s'",
                             name);
    text_copy(ban->override, sizeof ban->override, name);
    matcher_narrow_guards(&ban->matcher, ban->op, !guard_name_is_deliberate(text));
    return 0;
}

/* Tells a guard from an override that is mistyped or not installed, by the name and the `match`. */
static bool names_a_guard(const struct reader *reader, const char *name, const struct ban *ban)
{
    const struct matcher *matcher = &ban->matcher;
    struct error invalid;

    if (guard_name_explicit(name))
        return true;
    if (registry_find(reader->registry, name) || guard_op_check_name(name, &invalid))
        return false;
    if (!matcher_accepts_op(matcher, &guard_op_any))
        return matcher_named_guard(matcher, name);
    return matcher->filter_count == 1 || !bans_resembles_override(reader->registry, name);
}

/* The override need not be installed, or else uninstalling a banned one would break the policy. */
static int read_override(const struct reader *reader, const struct field *field, struct ban *ban)
{
    const struct document *doc = reader->doc;
    const char *name;

    if (fields_text(doc, field, &name))
        return ERR_INVALID;
    if (names_a_guard(reader, name, ban))
        return read_guard(reader, field, name, ban);
    text_copy(ban->override, sizeof ban->override, name);
    if (manifest_check_name(name, doc->err))
        return document_fail(doc, field->value,
                             "override: '%.80s' is not valid: expected one override's whole name",
                             name);

    const struct override *override = registry_find(reader->registry, name);
    for (size_t i = 0; !override && i < reader->registry->count; i++) {
        if (strcasecmp(name, reader->registry->overrides[i]->name) == 0)
            return document_fail(doc, field->value, "override: write '%s' as '%s'", name,
                                 reader->registry->overrides[i]->name);
    }
    if (!override)
        return 0;
    ban->op = override->op;
    if (!matcher_accepts_op(&ban->matcher, override->op))
        return document_fail(doc, field->value,
                             "override: '%s' implements %s, which this entry never matches", name,
                             override->op->name);
    if (!matcher_accepts_backend(&ban->matcher, override->backend))
        return document_fail(
            doc, field->value,
            "override: '%s' is for the %s back end, which this entry never matches", name,
            backend_name(override->backend));
    return 0;
}

static int read_shared_keys(const struct reader *reader, const struct field *entry,
                            const struct field *fields, struct ban *ban)
{
    const struct document *doc = reader->doc;
    const char *note;

    if (!fields[KEY_OVERRIDE].value)
        return document_fail(doc, entry->value, "missing key 'override'");
    if (matcher_read(doc, &fields[KEY_MATCH], &ban->matcher) ||
        read_override(reader, &fields[KEY_OVERRIDE], ban) ||
        fields_optional_text(doc, &fields[KEY_NOTE], &note))
        return ERR_INVALID;
    ban->note = text_sanitize(alloc_string(note), true);
    for (size_t end = strlen(ban->note); end > 0 && ban->note[end - 1] == '\n';)
        ban->note[--end] = '\0';
    return pattern_check_size(bans_pattern(ban), doc->err) ? fields_fail(doc, &fields[KEY_MATCH])
                                                           : 0;
}

static int read_ban(const struct reader *reader, const struct field *entry, struct ban *ban)
{
    struct field fields[] = {{"override"}, {"match"}, {"note"}, {"expires"}};

    if (fields_read(reader->doc, entry, fields, ARRAY_COUNT(fields)) ||
        read_shared_keys(reader, entry, fields, ban))
        return ERR_INVALID;
    return fields[KEY_TIME].value ? read_time(reader->doc, &fields[KEY_TIME], &ban->expires) : 0;
}

static int read_lift(const struct reader *reader, const struct field *entry, struct ban *lift)
{
    static const char *const REASONS[] = {REASONS_OF_DENIALS};
    struct field fields[KEY_COUNT] = {{"override"}, {"match"}, {"note"}, {"before"}, {"reason"}};
    const struct document *doc = reader->doc;
    char now[UNITS_TEXT_BYTES];
    size_t reason;

    if (fields_read(doc, entry, fields, KEY_COUNT) || read_shared_keys(reader, entry, fields, lift))
        return ERR_INVALID;
    if (lift->matcher.users.count || lift->matcher.devices.count)
        return document_fail(doc, fields[KEY_MATCH].value,
                             "a stored denial binds every user and every device of its model, so "
                             "a lift cannot match 'user' or 'device'");
    if (!fields[KEY_TIME].value)
        return document_fail(doc, entry->value,
                             "missing key 'before', which keeps later failures denied: to lift "
                             "all so far, add 'before: %s'",
                             units_format_date(time(NULL) + 1, now));
    if (fields[KEY_REASON].value) {
        if (fields_word(doc, &fields[KEY_REASON], REASONS, ARRAY_COUNT(REASONS), &reason))
            return ERR_INVALID;
        lift->reason = REASONS[reason];
    }
    return read_time(doc, &fields[KEY_TIME], &lift->before);
}

static int read_list(const struct reader *reader, const struct field *field, struct ban_list *list)
{
    const yaml_node_t *node = field->value;
    int rc = 0;

    if (document_is_null(node))
        return 0;
    if (node->type != YAML_SEQUENCE_NODE)
        return document_fail(reader->doc, node,
                             "%s: expected a list: start each entry with '- override: '",
                             field->name);

    const yaml_node_item_t *items = node->data.sequence.items.start;
    size_t count = (size_t)(node->data.sequence.items.top - items);
    list->entries = alloc_zeroed(count, sizeof *list->entries);
    while (!rc && list->count < count) {
        const yaml_node_t *item = document_node(reader->doc, items[list->count]);
        struct ban *ban = &list->entries[list->count++];

        ban->line = item->start_mark.line + 1;
        ban->column = item->start_mark.column + 1;
        if (item->type == YAML_SCALAR_NODE)
            return document_fail(reader->doc, item,
                                 "%s: expected an entry such as '- override: %.80s'", field->name,
                                 (const char *)item->data.scalar.value);
        rc = reader->read_entry(reader, &(struct field){"an entry", item, item}, ban);
    }
    return rc;
}

int bans_read_deny(const struct document *doc, const struct field *field,
                   const struct registry *registry, struct ban_list *list)
{
    return read_list(&(struct reader){doc, registry, read_ban}, field, list);
}

int bans_read_lift(const struct document *doc, const struct field *field,
                   const struct registry *registry, struct ban_list *list)
{
    return read_list(&(struct reader){doc, registry, read_lift}, field, list);
}

void bans_clear(struct ban_list *list)
{
    for (size_t i = 0; i < list->count; i++) {
        matcher_clear(&list->entries[i].matcher);
        free(list->entries[i].note);
    }
    free(list->entries);
    *list = (struct ban_list){0};
}
