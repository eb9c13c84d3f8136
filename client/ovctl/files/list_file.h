/*
 * A list of shapes and denials, one on each line. `ovctl shapes` and `export` write such files, and
 * `warm` and `import` read them.
 */
#pragma once

#include <jansson.h>
#include <stdio.h>

#include "kernels/contract/shape.h"
#include "ovd.pb-c.h"

#define LIST_FILE_VERSION 1
#define LIST_FILE_LIMIT_BYTES (1 << 30)
#define LIST_FILE_LINE_LIMIT_BYTES (128 << 10) /* a denial's script may double in JSON */
/* Ranges and lists may expand a file to this many more shapes than it has lines. */
#define LIST_FILE_MAX_EXPANSION 65536

struct list_file_shape {
    size_t line;
    struct shape shape; /* a guard's, or one that shape_example can make a call of */
};

/* Only the syntax has been checked. The daemon checks the content. */
struct list_file_denial {
    size_t line;
    Ovd__Denial *denial;
};

struct list_file {
    struct list_file_shape *shapes;
    struct list_file_denial *denials;
    size_t shape_count, denial_count;
    size_t partial_guard_count; /* lines of a guard that leave keys out, and so give no shape */
    /* Lines that look like a shape but that this release cannot use, such as one of a newer op. */
    size_t unusable_count;
    struct error first_unusable; /* reads "line: message" */
};

/*
 * Each reads a whole file. Errors are ERR_IN_FILE, and read "path:line: message". The caller must
 * clear *file, whatever the result. list_file_load takes "-" for standard input.
 */
int list_file_read(FILE *stream, const char *path, struct list_file *file, struct error *err);
int list_file_load(const char *path, struct list_file *file, struct error *err);
void list_file_clear(struct list_file *file);

/* Parses a shape that the daemon sent as JSON. False if no call can have those keys. */
bool list_file_parse_shape(const char *op, const json_t *keys, struct shape *shape);

/* Writes the version line, and then the shapes: objects with `op`, `shape` and perhaps `keys`. */
void list_file_write_shapes(FILE *stream, const json_t *shapes);
void list_file_write_denial(FILE *stream, const json_t *denial);
