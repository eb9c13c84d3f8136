#include "daemon/registry/manifest.h"

#include <ctype.h>
#include <stdlib.h>
#include <strings.h>

#include "base/alloc.h"
#include "base/array.h"
#include "base/text.h"
#include "base/units.h"
#include "daemon/registry/binary.h"
#include "daemon/yaml/fields.h"

#define DEFAULT_PLANNER "planner.c"

static const struct override_file *find_file(const struct override *override, const char *name)
{
    for (size_t i = 0; i < override->file_count; i++) {
        if (strcmp(override->files[i].name, name) == 0)
            return &override->files[i];
    }
    return NULL;
}

bool manifest_is_valid_name(const char *name)
{
    bool valid = isalnum((unsigned char)*name) && strlen(name) < OVERRIDE_NAME_BYTES;

    for (const char *at = name; *at; at++)
        valid = valid && (isalnum((unsigned char)*at) || strchr("._-", *at));
    return valid;
}

static int read_name(const struct document *doc, const struct field *field,
                     struct override *override)
{
    const char *name;

    if (fields_text(doc, field, &name))
        return ERR_INVALID;
    if (!manifest_is_valid_name(name))
        return document_fail(doc, field->value,
                             "name: '%.80s' is not valid: expected up to %d letters, digits, '.', "
                             "'_' or '-', starting with a letter or digit",
                             name, OVERRIDE_NAME_BYTES - 1);
    if (strcasecmp(name, "reference") == 0 || strcasecmp(name, "auto") == 0)
        return document_fail(doc, field->value, "name: '%s' is reserved for policies", name);
    text_copy(override->name, sizeof override->name, name);
    return 0;
}

static int read_op(const struct document *doc, const struct field *field, struct override *override)
{
    return fields_op(doc, field, &override->op);
}

static int read_backend(const struct document *doc, const struct field *field,
                        struct override *override)
{
    return fields_backend(doc, field, &override->backend);
}

static int read_file_name(const struct document *doc, const struct field *field,
                          const struct override *override, const char *fallback, bool for_cc,
                          char **out)
{
    const yaml_node_t *node = field->value ? field->value : doc->root;
    const char *name = fallback;
    char known[400] = "";

    if (field->value && fields_text(doc, field, &name))
        return ERR_INVALID;
    if (!find_file(override, name + (strncmp(name, "./", 2) == 0 ? 2 : 0))) {
        for (size_t i = 0; i < override->file_count; i++)
            text_append_item(known, sizeof known, override->files[i].name);
        return document_fail(doc, node, "%s: '%.80s' is not a file in this folder, which has %s",
                             field->name, name, known);
    }

    /* cc picks the language by the suffix. */
    const char *suffix = strrchr(name, '.');
    if (for_cc && (!suffix || strcmp(suffix, ".c") != 0))
        return document_fail(doc, node, "%s: '%.80s' is built as C, so it must end in .c",
                             field->name, name);
    *out = alloc_string(basename(name));
    return 0;
}

static int read_binary(const struct document *doc, const struct field *field,
                       struct override *override)
{
    if (!field->value)
        return override->source ? 0 : document_fail(doc, doc->root, "missing key 'source'");
    if (override->source)
        return document_fail(doc, field->key, "binary: give this or 'source', not both");
    if (override->backend != BACKEND_CUDA)
        return document_fail(doc, field->key, "binary: only a cuda override can be prebuilt");
    if (read_file_name(doc, field, override, "", false, &override->source))
        return ERR_INVALID;

    const struct override_file *file = find_file(override, override->source);
    override->binary = alloc_zeroed(1, sizeof *override->binary);
    if (binary_parse(override->binary, file->data, file->size, doc->err))
        return document_fail(doc, field->value, "binary: '%.80s' %s", file->name,
                             doc->err->message);
    return 0;
}

static int read_source(const struct document *doc, const struct field *field,
                       struct override *override)
{
    if (!field->value)
        return 0;
    if (read_file_name(doc, field, override, "", override->backend == BACKEND_HOST,
                       &override->source))
        return ERR_INVALID;

    const struct override_file *file = find_file(override, override->source);
    if (binary_is_meant(file->data, file->size))
        return document_fail(
            doc, field->value,
            "source: '%.80s' is compiled code: a cubin or a fatbin goes under 'binary'",
            file->name);
    return 0;
}

static int read_planner(const struct document *doc, const struct field *field,
                        struct override *override)
{
    return read_file_name(doc, field, override, DEFAULT_PLANNER, true, &override->planner);
}

static int read_priority(const struct document *doc, const struct field *field,
                         struct override *override)
{
    const char *text = "0";
    int64_t magnitude;

    if (field->value && fields_text(doc, field, &text))
        return ERR_INVALID;
    if (units_parse_count(text + (*text == '-' || *text == '+'), &magnitude, doc->err) ||
        magnitude > MANIFEST_MAX_PRIORITY)
        return document_fail(doc, field->value ? field->value : doc->root,
                             "priority: '%.80s' is not a whole number from -%d to %d", text,
                             MANIFEST_MAX_PRIORITY, MANIFEST_MAX_PRIORITY);
    override->priority = (int)(*text == '-' ? -magnitude : magnitude);
    return 0;
}

static int read_nondeterministic(const struct document *doc, const struct field *field,
                                 struct override *override)
{
    return field->value ? fields_flag(doc, field, &override->nondeterministic) : 0;
}

/* It is shown in a table, so it becomes one line. */
static int read_description(const struct document *doc, const struct field *field,
                            struct override *override)
{
    const yaml_node_t *node = field->value;
    bool blank =
        document_is_null(node) || (node->type == YAML_SCALAR_NODE && node->data.scalar.length == 0);
    const char *text = "";

    if (!blank && fields_text(doc, field, &text))
        return ERR_INVALID;

    char *line = alloc_string(text);
    for (char *at = line; (at = strpbrk(at, "\t\n"));)
        *at = ' ';
    for (size_t end = strlen(line); end > 0 && line[end - 1] == ' ';)
        line[--end] = '\0';
    override->description = text_sanitize(line, false);
    return 0;
}

/* Read in this order. An optional key's reader also runs when the key is absent. */
static const struct {
    const char *name;
    bool required;
    int (*read)(const struct document *, const struct field *, struct override *);
} KEYS[] = {
    {"version", true, NULL},
    {"name", true, read_name},
    {"op", true, read_op},
    {"backend", true, read_backend},
    {"source", false, read_source},
    {"binary", false, read_binary},
    {"planner", false, read_planner},
    {"priority", false, read_priority},
    {"nondeterministic", false, read_nondeterministic},
    {"description", false, read_description},
};

static int read_keys(const struct document *doc, struct override *override)
{
    struct field fields[ARRAY_COUNT(KEYS)];

    for (size_t i = 0; i < ARRAY_COUNT(KEYS); i++)
        fields[i] = (struct field){.name = KEYS[i].name};

    int rc = fields_read_root(doc, "the manifest", OVD_OVERRIDE_VERSION, fields, ARRAY_COUNT(KEYS));
    for (size_t i = 0; !rc && i < ARRAY_COUNT(KEYS); i++) {
        if (KEYS[i].required && !fields[i].value)
            rc = document_fail(doc, doc->root, "missing key '%s'", KEYS[i].name);
        else if (KEYS[i].read)
            rc = KEYS[i].read(doc, &fields[i], override);
    }
    return rc;
}

int manifest_read(struct override *override, struct error *err)
{
    const struct override_file *file = find_file(override, MANIFEST_NAME);
    struct document doc;

    if (!file)
        return error_set(err, ERR_NOT_FOUND, "%s: no file named " MANIFEST_NAME, override->path);

    char *path = alloc_format("%s/" MANIFEST_NAME, override->path);
    int rc = document_open(&doc, path, file->data, file->size, err);
    if (!rc)
        rc = read_keys(&doc, override);
    document_close(&doc);
    free(path);
    return rc;
}
