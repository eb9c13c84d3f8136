/*
 * A fill pattern describes the generated values of one tensor. Each value depends only on the
 * pattern, the row and the column, so a CPU and a GPU can both compute it. For C and CUDA.
 */
#pragma once

#include <math.h>
#include <stdint.h>

#include "kernels/contract/portable.h"

#define FILL_ROW_KINDS 7

/* Each row is uniform in centre ± its own radius, which lies between radius/spread and radius. */
struct random_range {
    float centre, radius, spread;
    float extreme; /* how many times larger an edge-case row may be; 0 for no edge cases */
};

struct fill_pattern {
    struct ovd_layout layout;
    long long rows;
    int dtype;
    uint64_t seed, turn; /* `turn` shifts which rows get which kind of edge case */
    struct random_range range;
    struct offset_range skipped;     /* these elements are left alone */
    long long nan_row, infinity_row; /* with edge cases; each may be past the last row */
};

struct fill_row {
    long long number;
    float radius;
    int one_signed;
    /* The columns of the only nonzero value, the NaN and the infinity. Each may be -1. */
    long long lone, nan, infinity;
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

/* A random number below `count`. Each `draw` gives an independent one. */
PORTABLE long long fill_pick(const struct fill_pattern *pattern, long long draw, long long count)
{
    return (long long)((random_bits(pattern->seed + 1, ~(uint64_t)draw) >> 16) % (uint64_t)count);
}

/* The column in which a row has its only nonzero value, its NaN or its infinity, if it has one. */
PORTABLE long long fill_special_column(const struct fill_pattern *pattern, long long row)
{
    return fill_pick(pattern, row + 2, pattern->layout.size[pattern->layout.rank - 1]);
}

/*
 * With edge cases, rows take turns at being ordinary, large, zero, tiny, of one sign, or zero but
 * for one element. None has equal terms: those would defeat a sum in fp32, which kernels may use.
 */
PORTABLE struct fill_row fill_row_of(const struct fill_pattern *pattern, long long number)
{
    enum { LARGE = 1, ZERO, TINY, ONE_SIGNED, LONE };
    struct random_range range = pattern->range;
    float shrink = powf(range.spread, fabsf(random_uniform(~pattern->seed, (uint64_t)number)));
    struct fill_row row = {number, range.radius / shrink, 0, -1, -1, -1};

    if (range.extreme == 0)
        return row;

    long long column = fill_special_column(pattern, number);
    uint64_t kind = ((uint64_t)number + pattern->turn) % FILL_ROW_KINDS;

    if (kind == LARGE)
        row.radius = range.radius * range.extreme;
    if (kind == ZERO || kind == TINY)
        row.radius = kind == ZERO ? 0 : range.radius / range.extreme / range.extreme;
    row.one_signed = kind == ONE_SIGNED;
    row.lone = kind == LONE ? column : -1;
    row.nan = number == pattern->nan_row ? column : -1;
    row.infinity = number == pattern->infinity_row ? column : -1;
    return row;
}

PORTABLE float fill_value(const struct fill_pattern *pattern, const struct fill_row *row,
                          long long column)
{
    long long columns = pattern->layout.size[pattern->layout.rank - 1];
    float value = random_uniform(pattern->seed, (uint64_t)(row->number * columns + column));

    if (column == row->nan || column == row->infinity)
        return column == row->nan ? NAN : copysignf(INFINITY, value);
    if (row->lone >= 0 && column != row->lone)
        return 0;
    return pattern->range.centre + row->radius * (row->one_signed ? -fabsf(value) : value);
}
