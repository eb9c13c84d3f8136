/*
 * Prints answers as text for people. Control characters are replaced, and on a terminal the text is
 * laid out to fit its width. No value is truncated.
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

/* Each prints one line: the first on stdout, the second on stderr. */
void print_line(const char *format, ...) __attribute__((format(printf, 1, 2)));
void print_diagnostic(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* A line that begins with `lead`. If it wraps, the later lines are indented past the lead. */
void print_item(const char *lead, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Limits stdout to `count` more lines. Output stops at the first row that does not fit. */
void print_limit_lines(int count);

/* Prints a reply's `warning`, if it has one, on stderr. */
void print_warning(const json_t *reply);

/* A label and a value, aligned with the fields around it. */
void print_field(const char *label, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Each prints members of objects. A member that is itself an object is shown as KEY=VALUE words. */
void print_fields(const json_t *object, const struct column *fields);
void print_table(const json_t *rows, const struct column *columns);

/* Prints an object's `evidence`, indented, unless its `detail` has that. True if it printed. */
bool print_evidence(const json_t *failure);

/* The fields of a reply's Outcome: what served, and why nothing better did. */
void print_outcome(const char *verb, const json_t *outcome);

/*
 * The first prints an override's name, op, back end and folder. The second prints a trial's
 * figures.
 */
void print_override(const json_t *override);
void print_proof(const json_t *proof);

/* A value as tables show it, on one line. The caller frees it. */
char *print_to_string(const json_t *value);
