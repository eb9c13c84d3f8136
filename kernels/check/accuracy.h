/*
 * Compares a kernel's outputs with exact values. Each tile is judged by itself, so that one bad
 * tile cannot hide in the total error.
 */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#include "kernels/contract/portable.h"

/* The elements of one output that hold results. */
struct accuracy_part {
    const struct ovd_operand *output; /* NULL past the last part */
    struct offset_range range;
};

/* The result of a check. Starts as zeros. */
struct accuracy {
    double error_squares, exact_squares;
    double tolerance; /* the loosest of the outputs' dtypes */
    bool sampled;     /* only part of the output was compared element by element */
    bool hide_values; /* set by the caller: the values are a client's, so quote none */
    bool failed;
    /*
     * Set by the caller, or NULL for all. Only these parts of the outputs hold results. The caller
     * has compared them all with the reference's, so a check that would sample need look only at
     * the rows in op_data.suspects.
     */
    const struct accuracy_part *parts;
    char first_wrong[160]; /* when failed: the first wrong element of the first bad tile */
};

/* Consecutive elements of one output, with their exact values. */
struct accuracy_tile {
    const char *operand;
    int dtype;
    int64_t first; /* the row-major number of the tile's first element */
    int64_t count;
    const float *got;
    const double *exact;
    double slack;       /* relative error to allow beyond the dtype's, where a sum cancels */
    double error_bound; /* absolute error to allow on top, in the 2-norm over the tile */
    int coarsest;       /* a coarser dtype whose tolerance applies instead, or 0 */
};

/*
 * Whether any of these elements of one row is in accuracy->parts. `first` is a row-major number.
 * accuracy_add ignores other elements anyway, so this only saves computing them.
 */
bool accuracy_wants(const struct accuracy *accuracy, const char *operand, int64_t first,
                    int64_t count);

void accuracy_add(struct accuracy *accuracy, const struct accuracy_tile *tile);

static inline double finite_square(double value)
{
    return isfinite(value) ? value * value : 0;
}

/* Records a failure that is not a matter of rounding. Only the first failure is kept. */
void accuracy_fail(struct accuracy *accuracy, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* |got - exact| / |exact| in the 2-norm, over every finite element so far. */
double accuracy_error(const struct accuracy *accuracy);
