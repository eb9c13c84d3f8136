/* A YAML file as a tree of bounded size, and errors that point into it. */
#pragma once

#include <stdbool.h>
#include <yaml.h>

#include "base/error.h"

#define DOCUMENT_MAX_DEPTH 16
#define DOCUMENT_MAX_NODES 500000 /* an alias counts as all that it stands for */
#define DOCUMENT_MAX_ANCHORS 1000
#define DOCUMENT_MAX_ALIASES 100000
#define DOCUMENT_SCALAR_BYTES 1024

struct document {
    const char *path;
    struct error *err; /* where every call on this document reports */
    yaml_document_t tree;
    const yaml_node_t *root;
};

/*
 * Refuses an empty file. In the tree, no scalar holds a NUL and no alias forms a cycle. `path`
 * and `err` must outlive the document, which needs closing even if this fails.
 */
int document_open(struct document *doc, const char *path, const char *text, size_t size,
                  struct error *err);
void document_close(struct document *doc);

const yaml_node_t *document_node(const struct document *doc, int id);

/* True for an absent node too. */
bool document_is_null(const yaml_node_t *node);

/* Writes "path:line:column: message", safe to print. The arguments may point into doc->err. */
void document_report(const struct document *doc, yaml_mark_t mark, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Reports at a node and yields the code. */
#define document_fail(doc, node, ...) \
    (document_report((doc), (node)->start_mark, __VA_ARGS__), ERR_INVALID)
