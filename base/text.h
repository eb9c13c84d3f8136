/* Strings in fixed buffers, and other people's bytes made safe to show. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

/* Both cut the text short rather than overflow, and always end it with NUL. */
void text_copy(char *out, size_t size, const char *text);
void text_append(char *out, size_t size, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Adds an item to a list with commas between, cutting it short in the same way. */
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

/* How many bytes to skip for the mark that some editors put first in a UTF-8 file. 0 if none. */
size_t text_byte_order_mark_size(const char *text);
