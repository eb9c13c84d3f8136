#include "daemon/policy/settings.h"

#include <assert.h>
#include <stdlib.h>
#include <strings.h>

#include "base/alloc.h"
#include "base/array.h"
#include "base/text.h"
#include "base/units.h"
#include "kernels/contract/guard_name.h"

const struct policy_settings policy_builtin_settings = {
    .compile_timeout_ms = 30000,
    .compile_memory_bytes = UINT64_C(4) << 30,
    .launch_timeout_ms = 2000,
    .trial_memory_bytes = UINT64_C(4) << 30,
    .audit_auto = true,
    .first_call = FIRST_CALL_AUTO,
    .run = RUN_AUTO,
    .use_auto = true,
};

const char *const policy_run_words[RUN_MODE_COUNT] = {
    [RUN_AUTO] = "auto",
    [RUN_ISOLATED] = "isolated",
    [RUN_LEASED] = "leased",
};

struct reader {
    const struct document *doc;
    const struct registry *registry;
    const struct matcher *matcher;
    struct parsed_settings *settings;
};

struct setting {
    const char *name;
    int (*read)(const struct reader *, const struct setting *, const struct field *);
    size_t offset; /* of a quantity or a flag, in struct policy_settings */
    int (*parse)(const char *text, uint64_t *value, struct error *err); /* for a quantity */
};

static int read_quantity(const struct reader *reader, const struct setting *setting,
                         const struct field *field)
{
    uint64_t *value = (uint64_t *)((char *)&reader->settings->values + setting->offset);
    const char *text;

    if (fields_text(reader->doc, field, &text))
        return ERR_INVALID;
    return setting->parse(text, value, reader->doc->err) ? fields_fail(reader->doc, field) : 0;
}

static int read_trial_memory(const struct reader *reader, const struct setting *setting,
                             const struct field *field)
{
    reader->settings->values.has_trial_memory = true;
    return read_quantity(reader, setting, field);
}

/*
 * Parses `max_local_bytes`. Its name gives the unit, so a plain number will do. Unlike other sizes,
 * it may be 0.
 */
static int parse_bytes(const char *text, uint64_t *bytes, struct error *err)
{
    int64_t count;

    if (strcasecmp(text, "0B") == 0)
        text = "0";
    if (text[strspn(text, "0123456789_-")])
        return units_parse_size(text, bytes, err);
    if (units_parse_count(text, &count, err))
        return ERR_INVALID;
    *bytes = (uint64_t)count;
    return 0;
}

static int read_flag(const struct reader *reader, const struct setting *setting,
                     const struct field *field)
{
    return fields_flag(reader->doc, field,
                       (bool *)((char *)&reader->settings->values + setting->offset));
}

static int read_audit(const struct reader *reader, const struct setting *setting,
                      const struct field *field)
{
    struct policy_settings *values = &reader->settings->values;
    struct error *err = reader->doc->err;
    const char *text;

    (void)setting;
    if (fields_text(reader->doc, field, &text))
        return ERR_INVALID;
    values->audit_ppm = 0;
    values->audit_auto = strcasecmp(text, "auto") == 0;
    if (values->audit_auto || !units_parse_share(text, &values->audit_ppm, err))
        return 0;
    error_format(err, ERR_INVALID, "%s; or write auto", err->message);
    return fields_fail(reader->doc, field);
}

const char *const policy_first_call_words[] = {
    [FIRST_CALL_AUTO] = "auto", [FIRST_CALL_REFERENCE] = "reference", [FIRST_CALL_WAIT] = "wait"};

static int read_first_call(const struct reader *reader, const struct setting *setting,
                           const struct field *field)
{
    size_t index;
    int rc = fields_word(reader->doc, field, policy_first_call_words, FIRST_CALL_COUNT, &index);

    (void)setting;
    if (!rc)
        reader->settings->values.first_call = (enum first_call)index;
    return rc;
}

static int read_run(const struct reader *reader, const struct setting *setting,
                    const struct field *field)
{
    size_t index;
    int rc = fields_word(reader->doc, field, policy_run_words, RUN_MODE_COUNT, &index);

    (void)setting;
    if (!rc)
        reader->settings->values.run = (enum run_mode)index;
    return rc;
}

static int unknown_override(const struct reader *reader, const struct field *item, const char *name)
{
    const struct registry *registry = reader->registry;
    char known[400] = "";

    for (size_t i = 0; i < registry->count; i++)
        text_append(known, sizeof known, ", %s", registry->overrides[i]->name);
    error_format(reader->doc->err, ERR_INVALID,
                 "unknown override '%.80s': expected auto, reference%s%s%s", name, known,
                 registry->problem_count ? "; a folder was skipped: " : "",
                 registry->problem_count ? registry->problems[0] : "");
    guard_name_suggest(name, reader->doc->err);
    return fields_fail(reader->doc, item);
}

static int add_guard(const struct reader *reader, const struct field *item, const char *name)
{
    struct parsed_settings *settings = reader->settings;
    const struct op *guard;

    if (guard_op_find(name, &guard, reader->doc->err))
        return fields_fail(reader->doc, item);
    if (reader->matcher && !matcher_accepts_op(reader->matcher, guard))
        return document_fail(reader->doc, item->value,
                             "use: this rule never matches the guard '%s'", name);
    if (settings->values.guard_count == MATCHER_MAX_OPS)
        return document_fail(reader->doc, item->value,
                             "use: the list is over the limit of %d guards", MATCHER_MAX_OPS);
    for (size_t i = 0; i < settings->values.guard_count; i++) {
        if (settings->own_guards[i] == guard)
            return document_fail(reader->doc, item->value, "use: '%s' is listed twice", name);
    }
    settings->own_guards[settings->values.guard_count++] = guard;
    return 0;
}

/* A name is a guard's only if the policy shows it, so that a missing override stays an error. */
static int add_override(const struct reader *reader, const struct field *item, const char *name)
{
    const struct override *override = registry_find(reader->registry, name);
    struct parsed_settings *settings = reader->settings;

    if (guard_name_explicit(name) ||
        (!override && reader->matcher && matcher_named_guard(reader->matcher, name)))
        return add_guard(reader, item, guard_name_bare(name));
    if (!override)
        return unknown_override(reader, item, name);
    if (reader->matcher && !matcher_accepts_op(reader->matcher, override->op))
        return document_fail(reader->doc, item->value,
                             "use: '%s' implements %s, which this rule never matches", name,
                             override->op->name);
    for (size_t i = 0; i < settings->values.use_count; i++) {
        if (settings->own_use[i] == override)
            return document_fail(reader->doc, item->value, "use: '%s' is listed twice", name);
    }
    settings->own_use[settings->values.use_count++] = override;
    return 0;
}

/* One `use` list may serve both back ends, so only one of its overrides need suit the rule's. */
static int check_backends(const struct reader *reader, const struct field *field)
{
    const struct policy_settings *values = &reader->settings->values;

    if (!reader->matcher || values->use_count == 0 || values->guard_count)
        return 0;
    for (size_t i = 0; i < values->use_count; i++) {
        if (matcher_accepts_backend(reader->matcher, values->use[i]->backend))
            return 0;
    }
    return document_fail(reader->doc, field->value,
                         "use: '%s' is for the %s back end, which this rule never matches",
                         values->use[0]->name, backend_name(values->use[0]->backend));
}

static int read_use(const struct reader *reader, const struct setting *setting,
                    const struct field *field)
{
    const struct document *doc = reader->doc;
    struct policy_settings *values = &reader->settings->values;
    bool ended = false;
    size_t count;

    (void)setting;
    if (fields_count_items(doc, field, &count))
        return ERR_INVALID;
    values->use = reader->settings->own_use = alloc_zeroed(count, sizeof(struct override *));
    values->guards = reader->settings->own_guards = alloc_zeroed(count, sizeof(struct op *));
    values->use_count = values->guard_count = 0;
    for (size_t i = 0; i < count; i++) {
        struct field item = fields_item(doc, field, i);
        const char *name;

        if (fields_text(doc, &item, &name))
            return ERR_INVALID;
        if (ended)
            return document_fail(doc, item.value,
                                 "use: '%.80s' is never tried, as it follows 'reference'", name);
        ended = strcasecmp(name, "reference") == 0;
        values->use_auto = strcasecmp(name, "auto") == 0;
        if (values->use_auto && count > 1)
            return document_fail(doc, item.value, "use: '%s' cannot be part of a list", name);
        if (!ended && !values->use_auto && add_override(reader, &item, name))
            return ERR_INVALID;
    }
    return check_backends(reader, field);
}

#define QUANTITY(parse, member) read_quantity, offsetof(struct policy_settings, member), parse
#define FLAG(member) #member, read_flag, offsetof(struct policy_settings, member)

static const struct setting SETTINGS[] = {
    {"compile_timeout", QUANTITY(units_parse_duration, compile_timeout_ms)},
    {"compile_memory", QUANTITY(units_parse_size, compile_memory_bytes)},
    {"launch_timeout", QUANTITY(units_parse_duration, launch_timeout_ms)},
    {"trial_memory", read_trial_memory, offsetof(struct policy_settings, trial_memory_bytes),
     units_parse_size},
    {"max_local_bytes", QUANTITY(parse_bytes, max_local_bytes)},
    {"audit", read_audit},
    {FLAG(allow_ptx)},
    {FLAG(allow_nondeterministic)},
    {FLAG(allow_slower)},
    {"first_call", read_first_call},
    {"run", read_run},
    {"use", read_use},
};
static_assert(ARRAY_COUNT(SETTINGS) == SETTINGS_KEY_COUNT, "one field for each setting");

void settings_name_fields(struct field fields[SETTINGS_KEY_COUNT])
{
    for (size_t i = 0; i < SETTINGS_KEY_COUNT; i++)
        fields[i] = (struct field){.name = SETTINGS[i].name};
}

int settings_read(const struct document *doc, const struct field fields[SETTINGS_KEY_COUNT],
                  const struct registry *registry, const struct matcher *matcher,
                  struct parsed_settings *settings)
{
    const struct reader reader = {doc, registry, matcher, settings};
    int rc = 0;

    for (size_t i = 0; !rc && i < SETTINGS_KEY_COUNT; i++) {
        if (fields[i].value)
            rc = SETTINGS[i].read(&reader, &SETTINGS[i], &fields[i]);
    }
    return rc;
}

void settings_clear(struct parsed_settings *settings)
{
    free(settings->own_use);
    free(settings->own_guards);
}
