#include "daemon/yaml/document.h"

#include <assert.h>
#include <stdarg.h>
#include <string.h>
#include <strings.h>

#include "base/text.h"

#define QUOTE_BYTES 80
#define NO_BREAK_SPACE "\xc2\xa0"

#define fail_at(doc, mark, ...) (document_report((doc), (mark), __VA_ARGS__), ERR_INVALID)

struct tally {
    int depth, nodes, anchors, aliases;
};

void document_report(const struct document *doc, yaml_mark_t mark, const char *format, ...)
{
    char message[ERROR_MESSAGE_BYTES];
    va_list args;

    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    error_format(doc->err, ERR_INVALID, "%s:%zu:%zu: %s", doc->path, mark.line + 1, mark.column + 1,
                 message);
    text_sanitize(doc->err->message, false);
}

const yaml_node_t *document_node(const struct document *doc, int id)
{
    return &doc->tree.nodes.start[id - 1];
}

bool document_is_null(const yaml_node_t *node)
{
    if (!node)
        return true;
    if (node->type != YAML_SCALAR_NODE || node->data.scalar.style != YAML_PLAIN_SCALAR_STYLE)
        return false;

    const char *text = (const char *)node->data.scalar.value;
    return !*text || strcmp(text, "~") == 0 || strcasecmp(text, "null") == 0;
}

static void start_parser(yaml_parser_t *parser, const char *text, size_t size)
{
    int ready = yaml_parser_initialize(parser);

    assert(ready);
    yaml_parser_set_input_string(parser, (const unsigned char *)text, size);
}

static int check_limit(const struct document *doc, yaml_mark_t mark, int count, int limit,
                       const char *what)
{
    return count > limit ? fail_at(doc, mark, "over the limit of %d %s", limit, what) : 0;
}

static int check_token(const struct document *doc, const yaml_token_t *token, struct tally *tally)
{
    yaml_mark_t mark = token->start_mark;

    switch (token->type) {
    case YAML_BLOCK_SEQUENCE_START_TOKEN:
    case YAML_BLOCK_MAPPING_START_TOKEN:
    case YAML_FLOW_SEQUENCE_START_TOKEN:
    case YAML_FLOW_MAPPING_START_TOKEN:
        return check_limit(doc, mark, ++tally->depth, DOCUMENT_MAX_DEPTH, "levels of nesting");
    case YAML_BLOCK_END_TOKEN:
    case YAML_FLOW_SEQUENCE_END_TOKEN:
    case YAML_FLOW_MAPPING_END_TOKEN:
        tally->depth--;
        return 0;
    /* Each of these tokens introduces a node, which may be empty and have no token of its own. */
    case YAML_BLOCK_ENTRY_TOKEN:
    case YAML_FLOW_ENTRY_TOKEN:
    case YAML_KEY_TOKEN:
    case YAML_DOCUMENT_START_TOKEN:
        return check_limit(doc, mark, ++tally->nodes, DOCUMENT_MAX_NODES, "keys and values");
    case YAML_ANCHOR_TOKEN:
        return check_limit(doc, mark, ++tally->anchors, DOCUMENT_MAX_ANCHORS, "anchors");
    case YAML_ALIAS_TOKEN:
        return check_limit(doc, mark, ++tally->aliases, DOCUMENT_MAX_ALIASES, "aliases");
    case YAML_TAG_TOKEN:
        return fail_at(doc, mark, "'%s%.80s' is a YAML tag, and tags are not supported",
                       token->data.tag.handle, token->data.tag.suffix);
    case YAML_TAG_DIRECTIVE_TOKEN:
        return fail_at(doc, mark, "'%%TAG' is not supported");
    default:
        return 0;
    }
}

/*
 * libyaml's loader is quadratic in nesting, anchors and tag directives, and cannot be stopped, so
 * the tokens are counted first. Syntax errors are left for the loader.
 */
static int check_tokens(const struct document *doc, const char *text, size_t size)
{
    struct tally tally = {0};
    yaml_parser_t parser;
    yaml_token_t token;
    int rc = 0;

    start_parser(&parser, text, size);
    while (!rc && tally.depth >= 0 && yaml_parser_scan(&parser, &token) &&
           token.type != YAML_NO_TOKEN) {
        rc = check_token(doc, &token, &tally);
        yaml_token_delete(&token);
    }
    yaml_parser_delete(&parser);
    return rc;
}

static yaml_mark_t mark_of_offset(const char *text, size_t offset)
{
    yaml_mark_t mark = {0};

    for (size_t i = 0; i < offset; i++) {
        mark.line += text[i] == '\n';
        mark.column = text[i] == '\n' ? 0 : mark.column + 1;
    }
    return mark;
}

/* Copies the part of the marked line that is around the mark. */
static void quote_line(const char *text, size_t size, yaml_mark_t mark, char out[QUOTE_BYTES])
{
    size_t at = 0, skip = mark.column < QUOTE_BYTES - 1 ? 0 : mark.column - QUOTE_BYTES / 2;

    for (size_t line = 0; at < size && line < mark.line; at++)
        line += text[at] == '\n';
    at = at + skip < size ? at + skip : size;
    while (at < size && text[at] == ' ')
        at++;
    snprintf(out, QUOTE_BYTES, "%.*s", (int)(size - at), text + at);
    out[strcspn(out, "\r\n")] = '\0';
}

static int syntax_error(const struct document *doc, const yaml_parser_t *parser, const char *text,
                        size_t size)
{
    bool bytes = parser->error == YAML_READER_ERROR;
    yaml_mark_t mark = bytes ? mark_of_offset(text, parser->problem_offset) : parser->problem_mark;
    const char *odd_space = memmem(text, size, NO_BREAK_SPACE, strlen(NO_BREAK_SPACE));
    char quote[QUOTE_BYTES] = "", detail[ERROR_MESSAGE_BYTES] = "";

    if (parser->encoding == YAML_UTF8_ENCODING)
        quote_line(text, size, mark, quote);
    if (*quote)
        text_append(detail, sizeof detail, " in '%s'", quote + strspn(quote, "\t"));
    if (bytes)
        text_append(detail, sizeof detail, ": save the file as UTF-8 text");
    else if (*quote == '\t')
        text_append(detail, sizeof detail, ": indent with spaces, not tabs");
    else if (odd_space)
        text_append(detail, sizeof detail,
                    "; line %zu has a no-break space, which YAML takes as text",
                    mark_of_offset(text, (size_t)(odd_space - text)).line + 1);
    else if (parser->context)
        text_append(detail, sizeof detail, " (%s, line %zu)", parser->context,
                    parser->context_mark.line + 1);
    return fail_at(doc, mark, "%s%s", parser->problem ? parser->problem : "out of memory", detail);
}

static int load(struct document *doc, const char *text, size_t size)
{
    yaml_parser_t parser;
    int rc = 0;

    start_parser(&parser, text, size);
    for (bool more = true; more && !rc;) {
        yaml_document_t next;
        if (!yaml_parser_load(&parser, &next)) {
            rc = syntax_error(doc, &parser, text, size);
            break;
        }

        const yaml_node_t *root = yaml_document_get_root_node(&next);
        more = root != NULL;
        if (!document_is_null(root) && !doc->root) {
            doc->tree = next;
            doc->root = root;
            continue;
        }
        /* A stray "---" makes an empty document, which is harmless. */
        if (!document_is_null(root))
            rc = fail_at(doc, next.start_mark, "'---' starts a second document: expected one");
        yaml_document_delete(&next);
    }
    yaml_parser_delete(&parser);
    return rc;
}

static int check_scalar(const struct document *doc, const yaml_node_t *node)
{
    const char *text = (const char *)node->data.scalar.value;

    if (node->data.scalar.length > DOCUMENT_SCALAR_BYTES)
        return document_fail(doc, node, "'%.40s...' is over the limit of %d bytes for a value",
                             text, DOCUMENT_SCALAR_BYTES);
    if (strlen(text) != node->data.scalar.length)
        return document_fail(doc, node, "a NUL character follows '%.80s'", text);
    return 0;
}

/* Walks the tree as its readers will, through every alias, so that their work is bounded too. */
/* NOLINTNEXTLINE(misc-no-recursion): it stops at DOCUMENT_MAX_DEPTH. */
static int check_tree(const struct document *doc, const yaml_node_t *node, int depth, int *nodes)
{
    int rc = check_limit(doc, node->start_mark, ++*nodes, DOCUMENT_MAX_NODES,
                         "keys and values, with aliases expanded");

    if (rc || node->type == YAML_SCALAR_NODE)
        return rc ? rc : check_scalar(doc, node);
    rc = check_limit(doc, node->start_mark, depth, DOCUMENT_MAX_DEPTH,
                     "levels of nesting, with aliases expanded");
    if (node->type == YAML_SEQUENCE_NODE) {
        const yaml_node_item_t *item = node->data.sequence.items.start;
        for (; !rc && item < node->data.sequence.items.top; item++)
            rc = check_tree(doc, document_node(doc, *item), depth + 1, nodes);
        return rc;
    }

    const yaml_node_pair_t *pair = node->data.mapping.pairs.start;
    for (; !rc && pair < node->data.mapping.pairs.top; pair++) {
        rc = check_tree(doc, document_node(doc, pair->key), depth + 1, nodes);
        if (!rc)
            rc = check_tree(doc, document_node(doc, pair->value), depth + 1, nodes);
    }
    return rc;
}

int document_open(struct document *doc, const char *path, const char *text, size_t size,
                  struct error *err)
{
    int nodes = 0;

    *doc = (struct document){.path = path, .err = err};
    int rc = check_tokens(doc, text, size);
    if (!rc)
        rc = load(doc, text, size);
    if (rc)
        return rc;
    if (!doc->root)
        return fail_at(doc, (yaml_mark_t){0}, "the file is empty: expected at least a 'version'");
    return check_tree(doc, doc->root, 1, &nodes);
}

void document_close(struct document *doc)
{
    yaml_document_delete(&doc->tree);
    doc->root = NULL;
}
