/* The text that `shapes` and `export` write, and `warm` and `import` read: an entry on each line.
 */
#pragma once

#include <jansson.h>
#include <stdio.h>

#include "kernels/contract/shape.h"
#include "ovd.pb-c.h"

#define INVENTORY_VERSION 1
#define INVENTORY_LIMIT_BYTES (1 << 30)
#define INVENTORY_LINE_LIMIT_BYTES (32 << 10)
/* How many more shapes than lines a file may have. */
#define INVENTORY_MAX_EXPANSION 65536

struct inventory_shape {
    size_t line;
    struct shape shape; /* one that shape_example can make a call of */
};

/* Only its form has been checked. The daemon judges what it says. */
struct inventory_denial {
    size_t line;
    Ovd__Denial *denial;
};

struct inventory {
    struct inventory_shape *shapes;
    struct inventory_denial *denials;
    size_t shape_count, denial_count;
    /* Lines that have a shape's form, but that this release cannot take, as a later one's may be.
     */
    size_t strange_count;
    struct error first_strange; /* as ERR_IN_FILE would be, less the path */
};

/*
 * Reads to the end. Errors are ERR_IN_FILE, and read "path:line: message". The caller clears the
 * inventory, whatever the result. inventory_load takes "-" for standard input.
 */
int inventory_read(FILE *stream, const char *path, struct inventory *inventory, struct error *err);
int inventory_load(const char *path, struct inventory *inventory, struct error *err);
void inventory_clear(struct inventory *inventory);

/* Whether a shape from the daemon can be given as keys. If so, it is in *shape. */
bool inventory_takes(const char *op, const json_t *keys, struct shape *shape);

/* Begins a file, with its version and objects that each have `op`, `shape` and perhaps `keys`. */
void inventory_write_shapes(FILE *stream, const json_t *shapes);
void inventory_write_denial(FILE *stream, const json_t *denial);
