/* Compares outputs with exact values, a tile at a time, so that no bad part hides in a whole. */
#pragma once

#include <math.h>
#include <stdbool.h>
#include <stdint.h>

#include "kernels/contract/portable.h"

struct accuracy_part {
    const struct ovd_operand *output; /* NULL past the last part */
    struct offset_range range;
};

/* Starts as zeros. */
struct accuracy {
    double error_squares, exact_squares;
    double tolerance; /* the loosest of the outputs' dtypes */
    bool sampled;     /* only part of the output was compared element by element */
    bool discreet;    /* the caller's to set: the values are a client's, so none is quoted */
    bool failed;
    /*
     * The caller's to set, or NULL. Only these parts of the outputs hold results, and the caller
     * has screened them all. So a check that would sample need look only at the suspects.
     */
    const struct accuracy_part *parts;
    char first_wrong[160]; /* when failed: the first wrong element of the first bad tile */
};

struct accuracy_tile {
    const char *operand;
    int dtype;
    int64_t first; /* the row-major number of the tile's first element */
    int64_t count;
    const float *got;
    const double *exact;
    double slack; /* relative error to allow beyond the dtype's, where a sum cancels */
    double doubt; /* the same as an absolute error, in the 2-norm over the tile */
    int coarsest; /* a looser dtype that the values came from, or 0 */
};

/*
 * Whether any of these elements of one row, by their row-major numbers, is in the caller's parts.
 * accuracy_add ignores those that are not, so this only saves the work of computing them.
 */
bool accuracy_wants(const struct accuracy *accuracy, const char *operand, int64_t first,
                    int64_t count);

void accuracy_add(struct accuracy *accuracy, const struct accuracy_tile *tile);

static inline double finite_square(double value)
{
    return isfinite(value) ? value * value : 0;
}

/* For a fault that is no matter of rounding. Only the first is kept. */
void accuracy_fail(struct accuracy *accuracy, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* |got - exact| / |exact| in the 2-norm, over every finite element so far. */
double accuracy_error(const struct accuracy *accuracy);
