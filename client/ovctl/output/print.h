/*
 * Answers as text for people. Everything that passes through here is made safe for a terminal, and
 * on one is laid out to fit its width. Nothing is cut short.
 */
#pragma once

#include <jansson.h>
#include <stdbool.h>

/* A member of an object to show. A list of these ends with one that has no label. */
struct column {
    const char *label;
    const char *key;
    const char *absent; /* shown for null or empty; if NULL, the field or column may be left out */
};

/* One line, on stdout and on stderr. */
void print_line(const char *format, ...) __attribute__((format(printf, 1, 2)));
void print_diagnostic(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* A line that begins with `lead`, as a term of a list does. If it wraps, it keeps clear of that. */
void print_item(const char *lead, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Standard output has room for this many more lines. It stops at the first row that needs more. */
void print_limit_lines(int count);

/* A reply's `warning`, if it has one, on stderr. */
void print_warning(const json_t *reply);

/* A label and a value, aligned with the fields around it. */
void print_field(const char *label, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* An object is shown as KEY=VALUE words, here and in tables. */
void print_fields(const json_t *object, const struct column *fields);
void print_table(const json_t *rows, const struct column *columns);

/* An object's `evidence` as indented lines, unless its `detail` says it all. Whether it printed. */
bool print_evidence(const json_t *failure);

/* The fields of a reply's Outcome: what served, and why nothing better did. */
void print_outcome(const char *verb, const json_t *outcome);

/* The fields that say which override this is, and those of a trial that it passed. */
void print_override(const json_t *override);
void print_proof(const json_t *proof);

/* A value as tables show it, on one line. The caller frees it. */
char *print_to_string(const json_t *value);
