/* The `layout` and `align` attributes of ops that work along rows. */
#pragma once

#include <stdint.h>

#include "ovd_override.h"

/* From the easiest to the hardest. A call has that of its hardest tensor. */
enum { ROWS_CONTIGUOUS, ROWS_SLICED, ROWS_STRIDED };

extern const char *const row_layout_words[];

struct row_layout {
    int64_t kind;
    int64_t align; /* in bytes, of every tensor's address and of a sliced one's rows */
};

/* Operand `per_row` has one element for each row, so its alignment does not count. */
struct row_layout row_layout_of(const struct ovd_problem *problem, int per_row);

/* Opens the gaps of `kind` in a matrix that came from layout_contiguous. */
void row_layout_spread(struct ovd_layout *matrix, int64_t kind);
