#include "daemon/policy/policy.h"

#include <search.h>
#include <stdarg.h>
#include <stdlib.h>
#include <time.h>

#include "base/alloc.h"
#include "base/file.h"
#include "base/text.h"
#include "base/units.h"
#include "kernels/contract/guard_name.h"

/* A lift's `before` may be this far ahead without a warning, so that it can say "tomorrow". */
#define LIFT_LEEWAY_S 86400

enum { TOP_VERSION, TOP_DEFAULTS, TOP_RULES, TOP_DENY, TOP_LIFT, TOP_COUNT };
enum { RULE_NAME, RULE_MATCH, RULE_SETTINGS, RULE_COUNT = RULE_SETTINGS + SETTINGS_KEY_COUNT };

struct parser {
    struct document doc;
    const struct registry *registry;
    struct policy *policy;
    void *named_rules; /* a tsearch tree */
    size_t warning_count;
};

static int by_name(const void *a, const void *b)
{
    return strcmp(((const struct policy_rule *)a)->name, ((const struct policy_rule *)b)->name);
}

static void do_not_free(void *rule)
{
    (void)rule;
}

static int read_name(struct parser *parser, const struct field *field, struct policy_rule *rule)
{
    const struct document *doc = &parser->doc;
    const char *name;

    if (fields_text(doc, field, &name))
        return ERR_INVALID;
    text_copy(rule->name, sizeof rule->name, name);
    if (strcmp(text_sanitize(rule->name, false), name) != 0)
        return document_fail(
            doc, field->value,
            "name: '%.80s' is not valid: expected up to %d bytes of printable text", name,
            POLICY_RULE_NAME_BYTES - 1);

    struct policy_rule **first = tsearch(rule, &parser->named_rules, by_name);
    if (!first)
        abort();
    if (*first != rule)
        return document_fail(doc, field->value,
                             "duplicate rule name '%s': it is already on line %zu", name,
                             (*first)->name_line);
    rule->name_line = field->value->start_mark.line + 1;
    return 0;
}

static int read_rule(struct parser *parser, const yaml_node_t *node, struct policy_rule *rule)
{
    const struct document *doc = &parser->doc;
    struct field fields[RULE_COUNT] = {{"name"}, {"match"}};
    bool empty = true;

    rule->line = node->start_mark.line + 1;
    rule->column = node->start_mark.column + 1;
    settings_name_fields(&fields[RULE_SETTINGS]);
    if (fields_read(doc, &(struct field){"a rule", node, node}, fields, RULE_COUNT))
        return ERR_INVALID;
    for (int i = RULE_MATCH; i < RULE_COUNT; i++)
        empty = empty && !fields[i].value;
    if (empty)
        return document_fail(doc, node,
                             "this rule has no 'match' and no setting, so it would only hide the "
                             "rules after it");
    if (fields[RULE_NAME].value && read_name(parser, &fields[RULE_NAME], rule))
        return ERR_INVALID;
    if (matcher_read(doc, &fields[RULE_MATCH], &rule->matcher))
        return ERR_INVALID;
    rule->settings.values = parser->policy->defaults.values;
    return settings_read(doc, &fields[RULE_SETTINGS], parser->registry, &rule->matcher,
                         &rule->settings);
}

static int read_rules(struct parser *parser, const yaml_node_t *list)
{
    struct policy *policy = parser->policy;
    int rc = 0;

    if (document_is_null(list))
        return 0;
    if (list->type != YAML_SEQUENCE_NODE)
        return document_fail(&parser->doc, list,
                             "rules: expected a list: start each rule with '- '");

    const yaml_node_item_t *items = list->data.sequence.items.start;
    size_t count = (size_t)(list->data.sequence.items.top - items);
    policy->rules = alloc_zeroed(count, sizeof *policy->rules);
    for (size_t i = 0; !rc && i < count; i++) {
        policy->rule_count++;
        rc = read_rule(parser, document_node(&parser->doc, items[i]), &policy->rules[i]);
    }
    return rc;
}

static int read_policy(struct parser *parser)
{
    const struct document *doc = &parser->doc;
    struct field top[TOP_COUNT] = {{"version"}, {"defaults"}, {"rules"}, {"deny"}, {"lift"}};
    struct field defaults[SETTINGS_KEY_COUNT];

    settings_name_fields(defaults);
    parser->policy->defaults.values = policy_builtin_settings;
    if (fields_read_root(doc, "the policy", POLICY_VERSION, top, TOP_COUNT) ||
        fields_read(doc, &top[TOP_DEFAULTS], defaults, SETTINGS_KEY_COUNT) ||
        settings_read(doc, defaults, parser->registry, NULL, &parser->policy->defaults) ||
        read_rules(parser, top[TOP_RULES].value) ||
        bans_read_deny(doc, &top[TOP_DENY], parser->registry, &parser->policy->deny))
        return ERR_INVALID;
    return bans_read_lift(doc, &top[TOP_LIFT], parser->registry, &parser->policy->lift);
}

/* Records a warning, as "path:line:column: warning: text". */
__attribute__((format(printf, 4, 5))) static void warn(struct parser *parser, size_t line,
                                                       size_t column, const char *format, ...)
{
    char text[ERROR_MESSAGE_BYTES];
    va_list arguments;

    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (parser->warning_count < POLICY_MAX_WARNINGS)
        parser->policy->warnings[parser->warning_count++] = text_sanitize(
            alloc_format("%s:%zu:%zu: warning: %s", parser->doc.path, line, column, text), false);
}

/* One policy may serve different nodes, so a name that this node lacks is only a warning. */
static void warn_of_user(struct parser *parser, size_t line, size_t column, const char *name)
{
    if (name)
        warn(parser, line, column, "there is no user '%.80s' here, so that name matches nothing",
             name);
}

static void warn_of_override(struct parser *parser, const struct ban *ban)
{
    struct error missing;

    error_format(&missing, ERR_NOT_FOUND, "there is no override '%s' here", ban->override);
    guard_name_suggest(ban->override, &missing);
    warn(parser, ban->line, ban->column, "%s", missing.message);
}

static void warn_of_entries(struct parser *parser, const struct ban_list *list)
{
    char date[UNITS_TEXT_BYTES];
    int64_t now = time(NULL);

    for (size_t i = 0; i < list->count; i++) {
        const struct ban *ban = &list->entries[i];

        if (!ban->op)
            warn_of_override(parser, ban);
        warn_of_user(parser, ban->line, ban->column, ban->matcher.unknown_user);
        if (ban->expires && ban->expires <= now)
            warn(parser, ban->line, ban->column, "this ban expired at %s",
                 units_format_date(ban->expires, date));
        if (ban->before > now + LIFT_LEEWAY_S)
            warn(parser, ban->line, ban->column,
                 "until %s, this lift also keeps other nodes' new denials from being imported",
                 units_format_date(ban->before, date));
    }
}

static void find_warnings(struct parser *parser)
{
    const struct policy *policy = parser->policy;

    warn_of_entries(parser, &policy->deny);
    warn_of_entries(parser, &policy->lift);
    for (size_t i = 0; i < policy->rule_count; i++) {
        const struct policy_rule *rule = &policy->rules[i];
        warn_of_user(parser, rule->line, rule->column, rule->matcher.unknown_user);
    }
}

static void hash_text(const char *text, size_t size, char hash[POLICY_HASH_BYTES])
{
    unsigned char bytes[crypto_hash_sha256_BYTES];

    crypto_hash_sha256(bytes, (const unsigned char *)text, size);
    sodium_bin2hex(hash, POLICY_HASH_BYTES, bytes, sizeof bytes);
}

int policy_parse(const char *path, const char *text, size_t size, const struct registry *registry,
                 struct policy **policy, struct error *err)
{
    char limit[UNITS_TEXT_BYTES];

    if (size > POLICY_LIMIT_BYTES)
        return error_set(err, ERR_LIMIT, "%s: %zu bytes is over the limit of %s", path, size,
                         units_format_size(POLICY_LIMIT_BYTES, limit));

    struct parser parser = {.registry = registry, .policy = alloc_zeroed(1, sizeof **policy)};
    int rc = document_open(&parser.doc, path, text, size, err);
    if (!rc)
        rc = read_policy(&parser);
    if (!rc) {
        find_warnings(&parser);
        hash_text(text, size, parser.policy->hash);
    }
    document_close(&parser.doc);
    tdestroy(parser.named_rules, do_not_free);
    if (rc)
        policy_free(parser.policy);
    else
        *policy = parser.policy;
    return rc;
}

int policy_load(const char *path, const struct registry *registry, struct policy **policy,
                struct error *err)
{
    char *text = NULL;
    size_t size;
    int rc = file_read(path, POLICY_LIMIT_BYTES, &text, &size, err);

    if (!rc)
        rc = policy_parse(path, text, size, registry, policy, err);
    free(text);
    return rc;
}

void policy_free(struct policy *policy)
{
    if (!policy)
        return;
    for (size_t i = 0; i < policy->rule_count; i++) {
        matcher_clear(&policy->rules[i].matcher);
        settings_clear(&policy->rules[i].settings);
    }
    for (char **warning = policy->warnings; *warning; warning++)
        free(*warning);
    bans_clear(&policy->deny);
    bans_clear(&policy->lift);
    free(policy->rules);
    settings_clear(&policy->defaults);
    free(policy);
}

size_t policy_rule_count(const struct policy *policy)
{
    return policy->rule_count;
}

const struct ban_list *policy_deny_list(const struct policy *policy)
{
    return &policy->deny;
}

const struct ban_list *policy_lift_list(const struct policy *policy)
{
    return &policy->lift;
}

const char *policy_hash(const struct policy *policy)
{
    return policy->hash;
}

char *const *policy_warnings(const struct policy *policy)
{
    return policy->warnings;
}

const struct ban *policy_next_ban(const struct policy *policy, const struct ban *previous,
                                  const char *override, const struct shape *shape,
                                  const struct origin *origin)
{
    struct origin_values values = matcher_number_origin(origin);

    for (size_t i = previous ? (size_t)(previous - policy->deny.entries) + 1 : 0;
         i < policy->deny.count; i++) {
        const struct ban *ban = &policy->deny.entries[i];

        if (strcmp(ban->override, override) == 0 && matcher_accepts(&ban->matcher, shape, &values))
            return ban;
    }
    return NULL;
}

struct policy_match policy_match(const struct policy *policy, const struct shape *shape,
                                 const struct origin *origin)
{
    struct origin_values values = matcher_number_origin(origin);

    for (size_t i = 0; i < policy->rule_count; i++) {
        const struct policy_rule *rule = &policy->rules[i];
        if (matcher_accepts(&rule->matcher, shape, &values))
            return (struct policy_match){*rule->name ? rule->name : NULL, &rule->settings.values};
    }
    return (struct policy_match){NULL, &policy->defaults.values};
}

const char *policy_why_isolated(const struct policy_settings *settings,
                                const struct override *override)
{
    if (settings->run == RUN_ISOLATED)
        return "the policy says `run: isolated`";
    if (settings->audit_ppm)
        return "the policy audits these calls, and only isolated ones can be audited";
    if (settings->run == RUN_AUTO && !override->shipped)
        return "it is not a shipped override, and the policy does not say `run: leased`";
    return NULL;
}

bool policy_is_reference_only(const struct policy_settings *settings)
{
    return !settings->use_auto && settings->use_count == 0 && settings->guard_count == 0;
}

static bool lists_guard(const struct policy_settings *settings, const char *name)
{
    for (size_t i = 0; i < settings->guard_count; i++) {
        if (strcmp(settings->guards[i]->name, name) == 0)
            return true;
    }
    return false;
}

bool policy_names_guard(const struct policy *policy, const char *name)
{
    for (size_t i = 0; i < policy->rule_count; i++) {
        const struct policy_rule *rule = &policy->rules[i];

        if (matcher_named_guard(&rule->matcher, name) || lists_guard(&rule->settings.values, name))
            return true;
    }
    return lists_guard(&policy->defaults.values, name);
}

bool policy_allows_guard(const struct policy_settings *settings, const struct op *guard)
{
    return settings->use_auto || lists_guard(settings, guard->name);
}

size_t policy_candidates(const struct policy_settings *settings, const struct registry *registry,
                         const struct op *op, enum backend backend,
                         const struct override *candidates[REGISTRY_MAX_OVERRIDES])
{
    size_t listed = settings->use_auto ? registry->count : settings->use_count, count = 0;

    for (size_t i = 0; i < listed; i++) {
        const struct override *override =
            settings->use_auto ? registry->overrides[i] : settings->use[i];
        if (override->op == op && override->backend == backend)
            candidates[count++] = override;
    }
    return count;
}
