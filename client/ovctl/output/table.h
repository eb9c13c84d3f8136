/* Laying out a table within a width. */
#pragma once

#include <stdbool.h>
#include <stdio.h>

struct table_column {
    const char *label;
    int width;  /* of its widest cell or its label; 0 leaves the column out */
    bool below; /* its cells go under their rows, each after the label */
};

/* Marks columns as `below`, the widest first, until the rest fit in `limit`. Column 0 stays. */
void table_fit(struct table_column *columns, size_t count, int limit);

/* Writes a row, or the headings if `cells` is NULL. */
void table_write_row(FILE *stream, int limit, const struct table_column *columns, size_t count,
                     char *const *cells);
