/* Compares outputs with exact values, a tile at a time, so that no bad part hides in a whole. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Starts as zeros. */
struct accuracy {
    double error_squares, exact_squares;
    double tolerance; /* the loosest of the outputs' dtypes */
    bool sampled;     /* only part of the output was compared element by element */
    bool discreet;    /* the caller's to set: the values are a client's, so none is quoted */
    bool failed;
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

void accuracy_add(struct accuracy *accuracy, const struct accuracy_tile *tile);

/* For a fault that is no matter of rounding. Only the first is kept. */
void accuracy_fail(struct accuracy *accuracy, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* |got - exact| / |exact| in the 2-norm, over every finite element so far. */
double accuracy_error(const struct accuracy *accuracy);
