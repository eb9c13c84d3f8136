/* Measuring UTF-8 text in a terminal's columns, and breaking it into lines that fit. */
#pragma once

#include <stdio.h>

/* The limit of a stream that is not a terminal. No text is wider. */
#define WRAP_UNLIMITED (1 << 30)

/* The current width of the stream, in columns. */
int wrap_limit(FILE *stream);

/* A wide character takes two columns, and a combining one none. */
int wrap_width(const char *text);

/*
 * Writes `lead` and then `text`, in lines of at most `limit` columns. Later lines are indented as
 * far as `lead` reaches, or less if that would leave little room. Lines break at spaces, and within
 * a word only if it is wider than `limit`.
 *
 * A line that breaks amid KEY=VALUE words ends with a backslash. Without it, a shell would run a
 * pasted shape's first line by itself, and a ban would cover more than was meant.
 */
void wrap_write(FILE *stream, int limit, const char *lead, const char *text);
