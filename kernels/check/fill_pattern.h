/* Generated values as data: each depends only on the stroke and its row and column. C and CUDA. */
#pragma once

#include <math.h>
#include <stdint.h>

#include "kernels/contract/portable.h"

#define STROKE_ROW_KINDS 7

/* Each row is uniform in centre ± its own radius, which lies between radius/spread and radius. */
struct random_range {
    float centre, radius, spread;
    float extreme; /* how many times larger an awkward row may be; 0 for no awkward values */
};

struct stroke {
    struct ovd_layout layout;
    long long rows;
    int dtype;
    uint64_t seed, turn; /* `turn` moves the awkward kinds along the rows */
    struct random_range range;
    struct offset_range skipped;     /* these elements are left alone */
    long long nan_row, infinity_row; /* for awkward values; each may be past the last row */
};

struct stroke_row {
    long long number;
    float radius;
    int one_signed;
    long long lone, nan, infinity; /* columns, or -1 */
};

PORTABLE uint64_t random_bits(uint64_t seed, uint64_t index)
{
    /* Two rounds of multiply and fold, with the fractions of the golden ratio and of pi. */
    uint64_t bits = (index + seed * 0x243f6a8885a308d3ULL) * 0x9e3779b97f4a7c15ULL;

    return (bits ^ bits >> 32) * 0x243f6a8885a308d3ULL;
}

/* Uniform in [-1, 1). */
PORTABLE float random_uniform(uint64_t seed, uint64_t index)
{
    return (float)(int32_t)(random_bits(seed, index) >> 40) * 0x1p-23F - 1;
}

PORTABLE long long stroke_pick(const struct stroke *stroke, long long draw, long long count)
{
    return (long long)((random_bits(stroke->seed + 1, ~(uint64_t)draw) >> 16) % (uint64_t)count);
}

/* Where a row has its lone element, its NaN or its infinity. */
PORTABLE long long stroke_odd_column(const struct stroke *stroke, long long row)
{
    return stroke_pick(stroke, row + 2, stroke->layout.size[stroke->layout.rank - 1]);
}

/* No kind of row is hard on a sum in fp32, as equal terms would be, since such sums are allowed. */
PORTABLE struct stroke_row stroke_row_of(const struct stroke *stroke, long long number)
{
    enum { LARGE = 1, ZERO, TINY, ONE_SIGNED, LONE };
    struct random_range range = stroke->range;
    float shrink = powf(range.spread, fabsf(random_uniform(~stroke->seed, (uint64_t)number)));
    struct stroke_row row = {number, range.radius / shrink, 0, -1, -1, -1};

    if (range.extreme == 0)
        return row;

    long long column = stroke_odd_column(stroke, number);
    uint64_t kind = ((uint64_t)number + stroke->turn) % STROKE_ROW_KINDS;

    if (kind == LARGE)
        row.radius = range.radius * range.extreme;
    if (kind == ZERO || kind == TINY)
        row.radius = kind == ZERO ? 0 : range.radius / range.extreme / range.extreme;
    row.one_signed = kind == ONE_SIGNED;
    row.lone = kind == LONE ? column : -1;
    row.nan = number == stroke->nan_row ? column : -1;
    row.infinity = number == stroke->infinity_row ? column : -1;
    return row;
}

PORTABLE float stroke_value(const struct stroke *stroke, const struct stroke_row *row,
                            long long column)
{
    long long columns = stroke->layout.size[stroke->layout.rank - 1];
    float value = random_uniform(stroke->seed, (uint64_t)(row->number * columns + column));

    if (column == row->nan || column == row->infinity)
        return column == row->nan ? NAN : copysignf(INFINITY, value);
    if (row->lone >= 0 && column != row->lone)
        return 0;
    return stroke->range.centre + row->radius * (row->one_signed ? -fabsf(value) : value);
}
