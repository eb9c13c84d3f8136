/*
 * Compares a kernel's outputs with exact values. An element may be off by what rounding to the
 * nearest value of its dtype explains. The rest of its error is held to f32's tolerance, whatever
 * the dtype, so a bias far below one unit in the last place shows. Each tile is judged by itself,
 * so that one bad tile cannot hide in the total error.
 */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#include "kernels/contract/portable.h"

/* The elements of one output that are to be checked. */
struct accuracy_part {
    const struct ovd_operand *output; /* NULL past the last part */
    struct offset_range range;        /* only these hold results */
    const uint8_t *suspects;          /* a flag for each row; only flagged rows are checked */
};

/* The result of a check. Starts as zeros. */
struct accuracy {
    double error_squares, exact_squares;
    double tolerance; /* the loosest of the outputs' dtypes */
    bool sampled;     /* only part of the output was compared element by element */
    bool hide_values; /* set by the caller: the values are a client's, so quote none */
    bool failed;
    /*
     * Set by a caller that has compared the outputs with the reference's, or NULL for all. With
     * parts, a check does not sample, and ends at the first failure.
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
    /* Absolute errors to allow on top. With one for each element, each is judged by itself. */
    const double *allowances;
    double error_bound; /* otherwise, one for the 2-norm over the tile */
};

/*
 * Whether any of these elements of one row is in accuracy->parts. `first` is a row-major number.
 * accuracy_add ignores other elements anyway, so this only saves computing them.
 */
bool accuracy_wants(const struct accuracy *accuracy, const char *operand, int64_t first,
                    int64_t count);

void accuracy_add(struct accuracy *accuracy, const struct accuracy_tile *tile);

/* Whether adding the tile would fail a check. An op can ask before it computes a costly bound. */
bool accuracy_would_fail(const struct accuracy_tile *tile);

static inline double finite_square(double value)
{
    return isfinite(value) ? value * value : 0;
}

/* Records a failure that is not a matter of rounding. Only the first failure is kept. */
void accuracy_fail(struct accuracy *accuracy, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* |got - exact| / |exact| in the 2-norm, over every finite element so far. */
double accuracy_error(const struct accuracy *accuracy);
