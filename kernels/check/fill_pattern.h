/*
 * A fill pattern describes the generated values of one tensor. Each value depends only on the
 * pattern, the row and the column, so a CPU and a GPU can both compute it. For C and CUDA.
 */
#pragma once

#include <math.h>
#include <stdint.h>

#include "kernels/contract/portable.h"

/* With edge cases, rows take turns at these kinds. */
enum {
    FILL_ROW_INFINITY, /* ordinary, but a tensor of few rows has its infinity here */
    FILL_ROW_LARGE,
    FILL_ROW_ZERO,
    FILL_ROW_TINY,
    FILL_ROW_ONE_SIGNED,
    FILL_ROW_LONE, /* zero but for one element */
    FILL_ROW_NAN,  /* ordinary, but a tensor of few rows has its NaN here */
    FILL_ROW_KINDS
};

/* Each row is uniform in centre ± its own radius, which lies between radius/spread and radius. */
struct random_range {
    float centre, radius, spread;
    float extreme; /* how many times larger an edge-case row may be; 0 for no edge cases */
};

/* Each value is `unit` times an integer from 1 to `levels`, with either sign. None is zero. */
struct random_integers {
    float unit;
    int levels;
    int positive;
    int powers;   /* the integers are the first `levels` powers of two instead */
    int halvings; /* the first row's unit is halved this often, and any other's at most so often */
};

/*
 * Each row is zero but for evenly spaced values, whose sizes lie between radius/2 and radius. From
 * row to row their places move, inwards from both ends, so that enough rows cover every column.
 */
struct random_impulses {
    float radius;
    int count; /* the most in a row; if that is over 1, the first row may have one more */
    int positive;
    int by_columns; /* swaps the roles of rows and columns */
};

enum fill_kind { FILL_UNIFORM, FILL_INTEGERS, FILL_IMPULSES };

struct fill_pattern {
    struct ovd_layout layout;
    long long rows;
    int dtype;
    uint64_t seed;
    uint64_t turn; /* the same for all tensors of a call: it chooses each row's kind or scale */
    struct offset_range skipped; /* these elements are left alone */

    enum fill_kind kind; /* which of the next three groups applies */
    struct random_range range;
    long long nan_row, infinity_row; /* with edge cases; each may be past the last row */

    struct random_integers integers;

    struct random_impulses impulses;
    long long spacing, shift; /* a power of two, and how far from the ends the impulses start */
};

struct fill_row {
    long long number;
    float radius; /* for integers, the unit */
    int one_signed;
    /* The columns of the only nonzero value, the NaN and the infinity. Each may be -1. */
    long long lone, nan, infinity;
    uint64_t key;       /* for integers */
    long long position; /* for impulses by columns: the row's number within its matrix */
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

/* No row has equal terms: those would defeat a sum in fp32, which kernels may use. */
PORTABLE void fill_uniform_row(const struct fill_pattern *pattern, struct fill_row *row)
{
    struct random_range range = pattern->range;
    uint64_t number = (uint64_t)row->number, kind = (number + pattern->turn) % FILL_ROW_KINDS;

    row->radius = range.radius / powf(range.spread, fabsf(random_uniform(~pattern->seed, number)));
    if (range.extreme == 0)
        return;

    long long column = fill_special_column(pattern, row->number);

    if (kind == FILL_ROW_LARGE)
        row->radius = range.radius * range.extreme;
    if (kind == FILL_ROW_ZERO || kind == FILL_ROW_TINY)
        row->radius = kind == FILL_ROW_ZERO ? 0 : range.radius / range.extreme / range.extreme;
    row->one_signed = kind == FILL_ROW_ONE_SIGNED;
    row->lone = kind == FILL_ROW_LONE ? column : -1;
    row->nan = row->number == pattern->nan_row ? column : -1;
    row->infinity = row->number == pattern->infinity_row ? column : -1;
}

PORTABLE void fill_integer_row(const struct fill_pattern *pattern, struct fill_row *row)
{
    uint32_t most = (uint32_t)pattern->integers.halvings;
    uint32_t draw = (uint32_t)(random_bits(pattern->turn, (uint64_t)row->number) >> 40);

    row->radius = pattern->integers.unit / (float)(1U << (row->number ? draw % (most + 1) : most));
    row->key = random_bits(pattern->seed, (uint64_t)row->number);
}

PORTABLE struct fill_row fill_row_of(const struct fill_pattern *pattern, long long number)
{
    struct fill_row row = {number, 0, 0, -1, -1, -1};

    if (pattern->kind == FILL_UNIFORM)
        fill_uniform_row(pattern, &row);
    else if (pattern->kind == FILL_INTEGERS)
        fill_integer_row(pattern, &row);
    else if (pattern->impulses.by_columns)
        row.position = number % pattern->layout.size[pattern->layout.rank - 2];
    return row;
}

PORTABLE float fill_draw(const struct fill_pattern *pattern, const struct fill_row *row,
                         long long column)
{
    long long columns = pattern->layout.size[pattern->layout.rank - 1];

    return random_uniform(pattern->seed, (uint64_t)(row->number * columns + column));
}

PORTABLE float fill_uniform(const struct fill_pattern *pattern, const struct fill_row *row,
                            long long column)
{
    float value = fill_draw(pattern, row, column);

    if (column == row->nan || column == row->infinity)
        return column == row->nan ? NAN : copysignf(INFINITY, value);
    if (row->lone >= 0 && column != row->lone)
        return 0;
    return pattern->range.centre + row->radius * (row->one_signed ? -fabsf(value) : value);
}

/* Most rounds have integers, so to save time four adjacent columns share the bits of one draw. */
PORTABLE uint64_t fill_integer_draw(const struct fill_row *row, long long column)
{
    return random_bits(row->key, (uint64_t)column / 4);
}

PORTABLE float fill_integer(const struct random_integers *integers, const struct fill_row *row,
                            uint16_t bits)
{
    int level = (bits & 0xfffe) * (uint16_t)integers->levels >> 16;
    int minus = bits & !integers->positive;

    return row->radius * (float)(1 - 2 * minus) *
           (float)(integers->powers ? 1 << level : level + 1);
}

PORTABLE float fill_impulse(const struct fill_pattern *pattern, const struct fill_row *row,
                            long long column)
{
    const struct random_impulses *impulses = &pattern->impulses;
    long long line = impulses->by_columns ? column : row->number;
    long long position = impulses->by_columns ? row->position : column;
    long long last = pattern->layout.size[pattern->layout.rank - 1 - impulses->by_columns] - 1;
    long long inwards = line / 2 + pattern->shift, first = line % 2 ? inwards : last - inwards;
    /* A tensor of one row has both of its ends tested too. */
    int is_corner = impulses->count > 1 && !line && !position;

    if ((position - first) & (pattern->spacing - 1) && !is_corner)
        return 0;

    float value = fill_draw(pattern, row, column);
    return copysignf(impulses->radius * (1 + fabsf(value)) / 2, impulses->positive ? 1 : value);
}

PORTABLE float fill_value(const struct fill_pattern *pattern, const struct fill_row *row,
                          long long column)
{
    if (pattern->kind == FILL_INTEGERS)
        return fill_integer(&pattern->integers, row,
                            (uint16_t)(fill_integer_draw(row, column) >> column % 4 * 16));
    return pattern->kind == FILL_IMPULSES ? fill_impulse(pattern, row, column)
                                          : fill_uniform(pattern, row, column);
}
