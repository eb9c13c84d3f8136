/* Reading a document's mappings, lists and words. Keys and words ignore case. */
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

/* The same for the top of a file, after checking its `version` against the newest one known. */
int fields_read_root(const struct document *doc, const char *what, int newest, struct field *fields,
                     size_t count);

/* A list's items. Any other value counts as a list of itself, and an empty list is an error. */
int fields_count_items(const struct document *doc, const struct field *list, size_t *count);
struct field fields_item(const struct document *doc, const struct field *list, size_t index);

/* Each takes one value that is not empty. The text belongs to the document. */
int fields_text(const struct document *doc, const struct field *field, const char **text);
int fields_count(const struct document *doc, const struct field *field, int64_t *count);
int fields_word(const struct document *doc, const struct field *field, const char *const *words,
                size_t count, size_t *index);
int fields_flag(const struct document *doc, const struct field *field, bool *flag);
int fields_op(const struct document *doc, const struct field *field, const struct op **op);
int fields_backend(const struct document *doc, const struct field *field, enum backend *backend);

/* Puts the field's position and name before the message in doc->err, and yields the code. */
#define fields_blame(doc, field) \
    document_fail((doc), (field)->value, "%s: %s", (field)->name, (doc)->err->message)
