/* Reads the mappings, lists and values of a YAML document. Keys and words ignore case. */
#pragma once

#include "daemon/yaml/document.h"
#include "kernels/contract/op.h"

#define FIELDS_MAX_KEYS 64

/* A key and its value, or one item of that value. */
struct field {
    const char *name;
    const yaml_node_t *key;
    const yaml_node_t *value; /* NULL if the key is absent */
};

/*
 * Finds the value of each named field in `parent`, which may be empty, following merge keys.
 * An unknown key or a repeated one is an error.
 */
int fields_read(const struct document *doc, const struct field *parent, struct field *fields,
                size_t count);

/* fields_read for the top level of a file. It first checks that `version` is at most `newest`. */
int fields_read_root(const struct document *doc, const char *what, int newest, struct field *fields,
                     size_t count);

/*
 * These count a list's items, and return one. A value that is not a list counts as a list of one.
 * An empty list is an error.
 */
int fields_count_items(const struct document *doc, const struct field *list, size_t *count);
struct field fields_item(const struct document *doc, const struct field *list, size_t index);

/* Each of these reads a single value that is not empty. *text points into the document. */
int fields_text(const struct document *doc, const struct field *field, const char **text);
int fields_count(const struct document *doc, const struct field *field, int64_t *count);
int fields_word(const struct document *doc, const struct field *field, const char *const *words,
                size_t count, size_t *index);
int fields_flag(const struct document *doc, const struct field *field, bool *flag);
int fields_op(const struct document *doc, const struct field *field, const struct op **op);
int fields_backend(const struct document *doc, const struct field *field, enum backend *backend);

/* As fields_text, but a key that is absent or has no value gives "". */
int fields_optional_text(const struct document *doc, const struct field *field, const char **text);

/* Puts the field's position and name before the message in doc->err. Evaluates to ERR_INVALID. */
#define fields_fail(doc, field) \
    document_fail((doc), (field)->value, "%s: %s", (field)->name, (doc)->err->message)
