/* The `layout` and `align` attributes of ops that work along rows. */
#pragma once

#include <stdint.h>

#include "ovd_override.h"

/* In order of difficulty for a kernel. A call has the kind of its most difficult tensor. */
enum { ROWS_CONTIGUOUS, ROWS_SLICED, ROWS_STRIDED };

extern const char *const row_layout_words[];

struct row_layout {
    int64_t kind;
    int64_t align; /* in bytes, of every tensor's address, and of each row of a sliced one */
};

/* Operand `per_row` has one element for each row, as rstd does, so its alignment is ignored. */
struct row_layout row_layout_of(const struct ovd_problem *problem, int per_row);

/* Widens the strides of a matrix from layout_contiguous, so that its layout is of this kind. */
void row_layout_spread(struct ovd_layout *matrix, int64_t kind);
