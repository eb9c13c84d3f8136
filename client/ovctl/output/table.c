#include "client/ovctl/output/table.h"

#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "client/ovctl/output/wrap.h"

#define GAP 2

void table_fit(struct table_column *columns, size_t count, int limit)
{
    for (;;) {
        struct table_column *widest = NULL;
        int total = -GAP;

        for (struct table_column *column = columns; column < columns + count; column++) {
            if (!column->width || column->below)
                continue;
            if (total > 0 && (!widest || column->width >= widest->width))
                widest = column;
            total += column->width + GAP;
        }
        if (total <= limit || !widest)
            return;
        widest->below = true;
    }
}

/* Padding is written only before the next cell, so that no line ends in spaces. */
static void write_beside(FILE *stream, int limit, const struct table_column *columns, size_t count,
                         char *const *cells)
{
    int padding = 0;

    for (size_t i = 0; i < count; i++) {
        const char *text = cells ? cells[i] : columns[i].label;

        if (!columns[i].width || columns[i].below)
            continue;
        /* A cell can be this wide only if table_fit has moved every other column below. */
        if (wrap_width(text) > limit) {
            wrap_write(stream, limit, "", text);
            return;
        }
        if (*text) {
            fprintf(stream, "%*s%s", padding, "", text);
            padding = 0;
        }
        padding += columns[i].width - wrap_width(text) + GAP;
    }
    fputc('\n', stream);
}

/* Short cells share a line. A cell of KEY=VALUE words gets its own, so that it is easy to copy. */
static void write_below(FILE *stream, int limit, const struct table_column *columns, size_t count,
                        char *const *cells)
{
    int used = 0;

    for (size_t i = 0; i < count; i++) {
        if (!columns[i].below || !*cells[i])
            continue;

        char *lead = alloc_format("%*s%s ", GAP, "", columns[i].label);
        int width = wrap_width(lead) + wrap_width(cells[i]);
        bool alone = width > limit || strchr(cells[i], '=');

        if (used && (alone || used + width > limit)) {
            fputc('\n', stream);
            used = 0;
        }
        if (alone) {
            wrap_write(stream, limit, lead, cells[i]);
        } else {
            fprintf(stream, "%s%s", lead, cells[i]);
            used += width;
        }
        free(lead);
    }
    if (used)
        fputc('\n', stream);
}

void table_write_row(FILE *stream, int limit, const struct table_column *columns, size_t count,
                     char *const *cells)
{
    write_beside(stream, limit, columns, count, cells);
    if (cells)
        write_below(stream, limit, columns, count, cells);
}
