/* Strings in fixed buffers, and sanitizing of untrusted text. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

/* These two truncate rather than overflow, and always end the text with a NUL. */
void text_copy(char *out, size_t size, const char *text);
void text_append(char *out, size_t size, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Appends an item to a comma-separated list. It truncates as text_append does. */
void text_append_item(char *list, size_t size, const char *item);

/*
 * Turns bytes that are not UTF-8, and control characters, into '?' in place, so that the text is
 * safe in a log, a terminal, JSON and protobuf. `multiline` keeps newlines and tabs.
 */
char *text_sanitize(char *text, bool multiline);

/* Whether text_sanitize would leave the text as it is. */
bool text_is_clean(const char *text, bool multiline);

/* text_copy, then text_sanitize to one line. Returns `out`. */
char *text_copy_clean(char *out, size_t size, const char *text);

/* The size of the byte order mark that some editors put first in a UTF-8 file, or 0 if none. */
size_t text_byte_order_mark_size(const char *text);
