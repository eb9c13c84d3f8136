/* Parses a YAML file into a tree of bounded size, and reports errors with their line and column. */
#pragma once

#include <stdbool.h>
#include <yaml.h>

#include "base/error.h"

#define DOCUMENT_MAX_DEPTH 16
#define DOCUMENT_MAX_NODES 500000 /* an alias counts as all the nodes that it expands to */
#define DOCUMENT_MAX_ANCHORS 1000
#define DOCUMENT_MAX_ALIASES 100000
#define DOCUMENT_SCALAR_BYTES 1024

struct document {
    const char *path;
    struct error *err; /* receives the error of every call on this document */
    yaml_document_t tree;
    const yaml_node_t *root;
};

/*
 * Parses `text`, which must not be empty. In the resulting tree, no scalar holds a NUL and no alias
 * forms a cycle. `path` and `err` must outlive the document. The caller closes the document, even
 * after a failure.
 */
int document_open(struct document *doc, const char *path, const char *text, size_t size,
                  struct error *err);
void document_close(struct document *doc);

const yaml_node_t *document_node(const struct document *doc, int id);

/* Whether the node is YAML's null. Also true if `node` is NULL. */
bool document_is_null(const yaml_node_t *node);

/* Writes "path:line:column: message", safe to print. The arguments may point into doc->err. */
void document_report(const struct document *doc, yaml_mark_t mark, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Reports an error at a node's position, and evaluates to ERR_INVALID. */
#define document_fail(doc, node, ...) \
    (document_report((doc), (node)->start_mark, __VA_ARGS__), ERR_INVALID)
