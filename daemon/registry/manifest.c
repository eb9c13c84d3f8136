#include "daemon/registry/manifest.h"

#include <ctype.h>
#include <stdlib.h>
#include <strings.h>

#include "base/alloc.h"
#include "base/text.h"
#include "base/units.h"
#include "daemon/registry/binary.h"
#include "daemon/registry/strip_key.h"
#include "daemon/yaml/fields.h"

#define DEFAULT_PLANNER "planner.c"

enum key {
    KEY_VERSION,
    KEY_NAME,
    KEY_OP,
    KEY_BACKEND,
    KEY_INCLUDE,
    KEY_SOURCE,
    KEY_BINARY,
    KEY_PLANNER,
    KEY_PRIORITY,
    KEY_NONDETERMINISTIC,
    KEY_DESCRIPTION,
    KEY_COUNT
};

int manifest_check_name(const char *name, struct error *err)
{
    bool valid = isalnum((unsigned char)*name) && strlen(name) < OVERRIDE_NAME_BYTES;

    for (const char *at = name; *at; at++)
        valid = valid && (isalnum((unsigned char)*at) || strchr("._-", *at));
    if (!valid)
        return error_set(err, ERR_INVALID,
                         "'%.80s' is not valid: expected up to %d letters, digits, '.', '_' or "
                         "'-', starting with a letter or digit",
                         name, OVERRIDE_NAME_BYTES - 1);
    if (strcasecmp(name, "reference") == 0 || strcasecmp(name, "auto") == 0)
        return error_set(err, ERR_INVALID, "'%s' is reserved for policies", name);
    return 0;
}

static int read_name(const struct document *doc, const struct field *field,
                     struct override *override)
{
    const char *name;

    if (fields_text(doc, field, &name))
        return ERR_INVALID;
    if (manifest_check_name(name, doc->err))
        return fields_fail(doc, field);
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
    if (!override_find_file(override, name + (strncmp(name, "./", 2) == 0 ? 2 : 0))) {
        for (size_t i = 0; i < override->file_count; i++)
            text_append_item(known, sizeof known, override->files[i].name);
        return document_fail(doc, node, "%s: '%.80s' is not a file in this folder, which has %s%s",
                             field->name, name, known,
                             strchr(name, '/') ? "; to use another folder's file, list the folder "
                                                 "under 'include' and give the name alone"
                                               : "");
    }

    /* The C compiler picks the language by the suffix. */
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

    const struct override_file *file = override_find_file(override, override->source);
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

    const struct override_file *file = override_find_file(override, override->source);
    if (binary_has_magic(file->data, file->size))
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

/* The description is shown in a table, so it is made into one line. */
static int read_description(const struct document *doc, const struct field *field,
                            struct override *override)
{
    const char *text;

    if (fields_optional_text(doc, field, &text))
        return ERR_INVALID;

    char *line = alloc_string(text);
    for (char *at = line; (at = strpbrk(at, "\t\n"));)
        *at = ' ';
    for (size_t end = strlen(line); end > 0 && line[end - 1] == ' ';)
        line[--end] = '\0';
    override->description = text_sanitize(line, false);
    return 0;
}

/* Read in the order of `enum key`. An optional key's reader also runs when the key is absent. */
static const struct {
    const char *name;
    bool required;
    int (*read)(const struct document *, const struct field *, struct override *);
} KEYS[KEY_COUNT] = {
    [KEY_VERSION] = {"version", true, NULL},
    [KEY_NAME] = {"name", true, read_name},
    [KEY_OP] = {"op", true, read_op},
    [KEY_BACKEND] = {"backend", true, read_backend},
    [KEY_INCLUDE] = {"include", false, NULL},
    [KEY_SOURCE] = {"source", false, read_source},
    [KEY_BINARY] = {"binary", false, read_binary},
    [KEY_PLANNER] = {"planner", false, read_planner},
    [KEY_PRIORITY] = {"priority", false, read_priority},
    [KEY_NONDETERMINISTIC] = {"nondeterministic", false, read_nondeterministic},
    [KEY_DESCRIPTION] = {"description", false, read_description},
};

static int find_keys(const struct document *doc, struct field fields[KEY_COUNT])
{
    for (enum key key = 0; key < KEY_COUNT; key++)
        fields[key] = (struct field){.name = KEYS[key].name};
    return fields_read_root(doc, "the manifest", OVD_OVERRIDE_VERSION, fields, KEY_COUNT);
}

static int read_include(const struct document *doc, const struct field *field,
                        struct override *override, manifest_add_folder *add_folder)
{
    size_t count = 0;
    int rc = field->value ? fields_count_items(doc, field, &count) : 0;

    for (size_t i = 0; !rc && i < count; i++) {
        struct field item = fields_item(doc, field, i);
        const char *given;

        if (i == MANIFEST_MAX_INCLUDES)
            return document_fail(doc, item.value, "include: over the limit of %d folders",
                                 MANIFEST_MAX_INCLUDES);
        if (fields_text(doc, &item, &given))
            return ERR_INVALID;

        char *folder =
            *given == '/' ? alloc_string(given) : alloc_format("%s/%s", override->path, given);
        if (add_folder(override, folder, doc->err))
            rc = fields_fail(doc, &item);
        free(folder);
    }
    return rc;
}

static int read_keys(const struct document *doc, const struct field fields[KEY_COUNT],
                     struct override *override, manifest_add_folder *add_folder)
{
    int rc = 0;

    for (enum key key = 0; !rc && key < KEY_COUNT; key++) {
        if (KEYS[key].required && !fields[key].value)
            rc = document_fail(doc, doc->root, "missing key '%s'", KEYS[key].name);
        else if (key == KEY_INCLUDE)
            rc = read_include(doc, &fields[key], override, add_folder);
        else if (KEYS[key].read)
            rc = KEYS[key].read(doc, &fields[key], override);
    }
    return rc;
}

/* Whether both values are absent, or both are the same scalar. */
static bool is_same_value(const yaml_node_t *a, const yaml_node_t *b)
{
    if (!a || !b)
        return a == b;
    return a->type == YAML_SCALAR_NODE && b->type == YAML_SCALAR_NODE &&
           a->data.scalar.style == b->data.scalar.style &&
           strcmp((const char *)a->data.scalar.value, (const char *)b->data.scalar.value) == 0;
}

/* Whether `text` is a manifest with no `include`, and with every other key as in `original`. */
static bool differs_only_in_include(const char *text, size_t size,
                                    const struct field original[KEY_COUNT])
{
    struct field fields[KEY_COUNT];
    struct document doc;
    struct error ignored;
    bool same = !document_open(&doc, "", text, size, &ignored) && !find_keys(&doc, fields);

    for (enum key key = 0; same && key < KEY_COUNT; key++)
        same = is_same_value(fields[key].value, key == KEY_INCLUDE ? NULL : original[key].value);
    document_close(&doc);
    return same;
}

static int strip_include(const struct document *doc, const struct field fields[KEY_COUNT],
                         struct override_file *manifest)
{
    const yaml_node_t *key = fields[KEY_INCLUDE].key;
    size_t size;
    char *text = strip_key(manifest->data, manifest->size, key, &size);

    if (!differs_only_in_include(text, size, fields)) {
        free(text);
        return document_fail(doc, key,
                             "include: copies of an override leave this key out, and here that "
                             "would change the others: put it first, with no anchor or merge key");
    }
    free(manifest->data);
    manifest->data = text;
    manifest->size = size;
    return 0;
}

int manifest_read(struct override *override, manifest_add_folder *add_folder, struct error *err)
{
    const struct override_file *file = override_find_file(override, MANIFEST_NAME);
    struct field fields[KEY_COUNT];
    struct document doc;

    if (!file)
        return error_set(err, ERR_NOT_FOUND, "%s: no file named " MANIFEST_NAME, override->path);

    char *path = alloc_format("%s/" MANIFEST_NAME, override->path);
    int rc = document_open(&doc, path, file->data, file->size, err);
    if (!rc)
        rc = find_keys(&doc, fields);
    if (!rc)
        rc = read_keys(&doc, fields, override, add_folder);
    /* Included files are inserted in order of name, so `file` may point at another by now. */
    if (!rc && fields[KEY_INCLUDE].value)
        rc = strip_include(&doc, fields, override_find_file(override, MANIFEST_NAME));
    document_close(&doc);
    free(path);
    return rc;
}
