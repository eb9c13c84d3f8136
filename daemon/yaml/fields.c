#include "daemon/yaml/fields.h"

#include <assert.h>
#include <string.h>
#include <strings.h>

#include "base/array.h"
#include "base/text.h"
#include "base/units.h"

#define NAME_LIST_BYTES 512

static const char *scalar(const yaml_node_t *node)
{
    return node->type == YAML_SCALAR_NODE ? (const char *)node->data.scalar.value : NULL;
}

static int wrong_kind(const struct document *doc, const struct field *field, const char *expected)
{
    const yaml_node_t *node = field->value;

    if (scalar(node))
        return document_fail(doc, node, "%s: expected %s, not '%.80s'", field->name, expected,
                             scalar(node));
    return document_fail(doc, node, "%s: expected %s, not a %s", field->name, expected,
                         node->type == YAML_SEQUENCE_NODE ? "list" : "mapping");
}

static int find_field(const struct document *doc, const struct field *parent,
                      const yaml_node_t *key, const struct field *fields, size_t count,
                      size_t *index)
{
    char known[NAME_LIST_BYTES] = "";

    if (!scalar(key))
        return wrong_kind(doc, &(struct field){parent->name, key, key}, "a word as the key");
    for (*index = 0; *index < count; ++*index) {
        if (strcasecmp(fields[*index].name, scalar(key)) == 0)
            return 0;
    }
    for (size_t i = 0; i < count; i++)
        text_append_item(known, sizeof known, fields[i].name);
    return document_fail(doc, key, "unknown key '%.80s' in %s: expected %s", scalar(key),
                         parent->name, known);
}

/* The first value found for a key wins: the mapping's own, then those it merges, in order. */
/* NOLINTNEXTLINE(misc-no-recursion): a document's depth is bounded. */
static int read_mapping(const struct document *doc, const struct field *parent,
                        struct field *fields, size_t count)
{
    const yaml_node_t *node = parent->value, *seen[FIELDS_MAX_KEYS + 1] = {0};
    struct field merge = {.name = parent->name};
    size_t merge_count = 0;

    if (node->type != YAML_MAPPING_NODE)
        return wrong_kind(doc, parent, "'key: value' pairs");
    for (const yaml_node_pair_t *pair = node->data.mapping.pairs.start;
         pair < node->data.mapping.pairs.top; pair++) {
        const yaml_node_t *key = document_node(doc, pair->key);
        bool merges = scalar(key) && strcmp(scalar(key), "<<") == 0;
        size_t index = count;

        if (!merges && find_field(doc, parent, key, fields, count, &index))
            return ERR_INVALID;
        if (seen[index])
            return document_fail(doc, key, "duplicate key '%s': it is already on line %zu",
                                 scalar(key), seen[index]->start_mark.line + 1);
        seen[index] = key;

        struct field *field = merges ? &merge : &fields[index];
        if (!field->value)
            *field = (struct field){field->name, key, document_node(doc, pair->value)};
    }

    int rc = merge.value ? fields_count_items(doc, &merge, &merge_count) : 0;
    for (size_t i = 0; !rc && i < merge_count; i++) {
        struct field merged = fields_item(doc, &merge, i);
        rc = read_mapping(doc, &merged, fields, count);
    }
    return rc;
}

int fields_read(const struct document *doc, const struct field *parent, struct field *fields,
                size_t count)
{
    assert(count <= FIELDS_MAX_KEYS);
    return document_is_null(parent->value) ? 0 : read_mapping(doc, parent, fields, count);
}

/*
 * Finds `version` before any other key is checked. A newer file may have unknown keys, and an error
 * about those would hide the real cause.
 */
static struct field find_version(const struct document *doc)
{
    const yaml_node_t *root = doc->root;

    for (const yaml_node_pair_t *pair = root->data.mapping.pairs.start;
         root->type == YAML_MAPPING_NODE && pair < root->data.mapping.pairs.top; pair++) {
        const yaml_node_t *key = document_node(doc, pair->key);
        if (scalar(key) && strcasecmp(scalar(key), "version") == 0)
            return (struct field){"version", key, document_node(doc, pair->value)};
    }
    return (struct field){0};
}

int fields_read_root(const struct document *doc, const char *what, int newest, struct field *fields,
                     size_t count)
{
    struct field version = find_version(doc);
    int64_t number = newest;

    if (version.value && fields_count(doc, &version, &number))
        return ERR_INVALID;
    if (version.value && (number < 1 || number > newest))
        return document_fail(doc, version.value, "version '%s' is %s this ovd: expected %d",
                             scalar(version.value), number ? "newer than" : "unknown to", newest);

    int rc = fields_read(doc, &(struct field){what, doc->root, doc->root}, fields, count);
    if (!rc && !version.value)
        return document_fail(doc, doc->root, "missing key 'version': add 'version: %d'", newest);
    return rc;
}

int fields_count_items(const struct document *doc, const struct field *list, size_t *count)
{
    const yaml_node_t *node = list->value;

    *count = 1;
    if (node->type == YAML_SEQUENCE_NODE)
        *count = (size_t)(node->data.sequence.items.top - node->data.sequence.items.start);
    if (*count == 0)
        return document_fail(doc, node, "%s: '[]' is an empty list: expected a value", list->name);
    return 0;
}

struct field fields_item(const struct document *doc, const struct field *list, size_t index)
{
    struct field item = *list;

    if (list->value->type == YAML_SEQUENCE_NODE)
        item.key = item.value = document_node(doc, list->value->data.sequence.items.start[index]);
    return item;
}

int fields_text(const struct document *doc, const struct field *field, const char **text)
{
    *text = scalar(field->value);
    if (!*text)
        return wrong_kind(doc, field, "a single value");
    if (document_is_null(field->value) || !**text)
        return document_fail(doc, field->key, "'%s' has no value", field->name);
    return 0;
}

int fields_optional_text(const struct document *doc, const struct field *field, const char **text)
{
    *text = "";
    if (document_is_null(field->value) || (scalar(field->value) && !*scalar(field->value)))
        return 0;
    return fields_text(doc, field, text);
}

int fields_count(const struct document *doc, const struct field *field, int64_t *count)
{
    const char *text;

    if (fields_text(doc, field, &text))
        return ERR_INVALID;
    return units_parse_count(text, count, doc->err) ? fields_fail(doc, field) : 0;
}

int fields_word(const struct document *doc, const struct field *field, const char *const *words,
                size_t count, size_t *index)
{
    char known[NAME_LIST_BYTES] = "";
    const char *text;

    if (fields_text(doc, field, &text))
        return ERR_INVALID;
    for (*index = 0; *index < count; ++*index) {
        if (strcasecmp(words[*index], text) == 0)
            return 0;
    }
    for (size_t i = 0; i < count; i++)
        text_append_item(known, sizeof known, words[i]);
    return document_fail(doc, field->value, "%s: '%.80s' is not one of %s", field->name, text,
                         known);
}

int fields_flag(const struct document *doc, const struct field *field, bool *flag)
{
    static const char *const WORDS[] = {"no", "yes", "false", "true", "off", "on"};
    size_t index = 0;
    int rc = fields_word(doc, field, WORDS, ARRAY_COUNT(WORDS), &index);

    *flag = index % 2;
    return rc;
}

int fields_op(const struct document *doc, const struct field *field, const struct op **op)
{
    const char *text;

    if (fields_text(doc, field, &text))
        return ERR_INVALID;
    if (op_find(text, op, doc->err))
        return document_fail(doc, field->value, "%s", doc->err->message);
    return 0;
}

int fields_backend(const struct document *doc, const struct field *field, enum backend *backend)
{
    const char *names[BACKEND_COUNT];
    size_t index = 0;

    for (int i = 0; i < BACKEND_COUNT; i++)
        names[i] = backend_name((enum backend)i);

    int rc = fields_word(doc, field, names, BACKEND_COUNT, &index);
    *backend = (enum backend)index;
    return rc;
}
