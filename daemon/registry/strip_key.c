#include "daemon/registry/strip_key.h"

#include <assert.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "base/alloc.h"
#include "base/text.h"

/* Text in UTF-8, or in UTF-16 with a byte order mark: the encodings that libyaml reads. */
struct encoded {
    const uint8_t *bytes;
    size_t first, size; /* the offsets of the first character, and of the end */
    size_t unit;        /* bytes in a code unit */
    bool big_endian;
};

/* A mapping's entry, with the comma that goes with it if the mapping is in braces. */
struct span {
    yaml_mark_t start, end;
    bool ends_with_comma;
};

static struct encoded detect_encoding(const char *text, size_t size)
{
    bool big_endian = strncmp(text, "\xfe\xff", 2) == 0;

    if (big_endian || strncmp(text, "\xff\xfe", 2) == 0)
        return (struct encoded){(const uint8_t *)text, 2, size, 2, big_endian};
    return (struct encoded){(const uint8_t *)text, text_byte_order_mark_size(text), size, 1};
}

/* The code unit at a byte offset, or 0 at the end. */
static unsigned unit_at(const struct encoded *text, size_t at)
{
    if (at + text->unit > text->size)
        return 0;
    if (text->unit == 1)
        return text->bytes[at];
    return (unsigned)text->bytes[at + !text->big_endian] << 8 | text->bytes[at + text->big_endian];
}

/* libyaml's marks count characters, not bytes. */
static size_t offset_of(const struct encoded *text, yaml_mark_t mark)
{
    unsigned mask = text->unit == 1 ? 0xc0 : 0xfc00, continuation = text->unit == 1 ? 0x80 : 0xdc00;
    size_t at = text->first;

    for (size_t i = 0; i < mark.index && at < text->size; i++) {
        do
            at += text->unit;
        while ((unit_at(text, at) & mask) == continuation);
    }
    return at;
}

static bool is_blank(unsigned unit)
{
    return unit == ' ' || unit == '\t';
}

static bool ends_line(unsigned unit)
{
    return unit == '\r' || unit == '\n' || unit == 0;
}

static int depth_change(yaml_token_type_t type)
{
    if (type == YAML_BLOCK_END_TOKEN || type == YAML_FLOW_SEQUENCE_END_TOKEN ||
        type == YAML_FLOW_MAPPING_END_TOKEN)
        return -1;
    return type == YAML_BLOCK_SEQUENCE_START_TOKEN || type == YAML_BLOCK_MAPPING_START_TOKEN ||
           type == YAML_FLOW_SEQUENCE_START_TOKEN || type == YAML_FLOW_MAPPING_START_TOKEN;
}

/* The next token's type and marks. The type is YAML_NO_TOKEN at the end. */
static yaml_token_t next_token(yaml_parser_t *parser)
{
    yaml_token_t token;

    yaml_parser_scan(parser, &token);
    yaml_token_t bare = {token.type, .start_mark = token.start_mark, .end_mark = token.end_mark};
    yaml_token_delete(&token);
    return bare;
}

/*
 * Goes by tokens, because the marks of the value's node do not bound its text: an alias has those
 * of its anchor, and a block list runs on over the comments that follow it.
 */
static struct span find_entry(yaml_parser_t *parser, const yaml_node_t *key)
{
    yaml_token_t token, previous = {0}, before_key = {0};
    struct span span = {key->start_mark, key->end_mark};

    while ((token = next_token(parser)).type && token.start_mark.index < key->end_mark.index) {
        if (token.type == YAML_KEY_TOKEN) {
            span.start = token.start_mark;
            before_key = previous;
        }
        previous = token;
    }
    for (int depth = 0; token.type; token = next_token(parser)) {
        depth += depth_change(token.type);
        if (depth == 0 && token.type == YAML_FLOW_ENTRY_TOKEN)
            return (struct span){span.start, token.end_mark, true};
        if (depth < 0 || (depth == 0 && token.type == YAML_KEY_TOKEN))
            break;
        if (token.type != YAML_BLOCK_END_TOKEN)
            span.end = token.end_mark;
    }
    if (before_key.type == YAML_FLOW_ENTRY_TOKEN)
        span.start = before_key.start_mark;
    return span;
}

/* The start of the line, if only blanks come before `at` on it. Otherwise SIZE_MAX. */
static size_t blank_line_start(const struct encoded *text, size_t at)
{
    while (at > text->first && is_blank(unit_at(text, at - text->unit)))
        at -= text->unit;
    return at == text->first || ends_line(unit_at(text, at - text->unit)) ? at : SIZE_MAX;
}

static size_t skip_blanks(const struct encoded *text, size_t at)
{
    while (is_blank(unit_at(text, at)))
        at += text->unit;
    return at;
}

/* The start of the next line, if only blanks and a comment follow `at`. Otherwise SIZE_MAX. */
static size_t blank_line_end(const struct encoded *text, size_t at)
{
    at = skip_blanks(text, at);
    if (unit_at(text, at) != '#' && !ends_line(unit_at(text, at)))
        return SIZE_MAX;
    while (!ends_line(unit_at(text, at)))
        at += text->unit;
    at += unit_at(text, at) == '\r' ? text->unit : 0;
    return at + (unit_at(text, at) == '\n' ? text->unit : 0);
}

char *strip_key(const char *text, size_t size, const yaml_node_t *key, size_t *new_size)
{
    struct encoded encoded = detect_encoding(text, size);
    yaml_parser_t parser;
    int ready = yaml_parser_initialize(&parser);

    assert(ready);
    yaml_parser_set_input_string(&parser, encoded.bytes, size);
    struct span span = find_entry(&parser, key);
    yaml_parser_delete(&parser);

    size_t from = offset_of(&encoded, span.start), to = offset_of(&encoded, span.end);
    size_t line_start = blank_line_start(&encoded, from);
    /* A block scalar's token already holds its last line break. */
    size_t line_end = span.end.column == 0 ? to : blank_line_end(&encoded, to);
    if (line_start != SIZE_MAX && line_end != SIZE_MAX) {
        from = line_start;
        to = line_end;
    } else if (span.ends_with_comma) {
        to = skip_blanks(&encoded, to);
    }

    *new_size = size - (to - from);
    char *stripped = alloc_zeroed(*new_size + 1, 1);
    memcpy(stripped, text, from);
    memcpy(stripped + from, text + to, size - to);
    return stripped;
}
