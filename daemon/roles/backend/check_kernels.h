/*
 * Digests and comparisons of tensors, computed on the device that holds them. Both back ends use
 * these functions, so this header is for C and CUDA.
 */
#pragma once

#include "kernels/check/fill_pattern.h"

#define DIGEST_CHUNKS 256
#define DIGEST_MAX_REGIONS 17
#define COMPARE_TILE_COLUMNS 64

/* The address and the size are both multiples of 8. */
struct region {
    char *at;
    uint64_t bytes;
};

struct regions {
    struct region each[DIGEST_MAX_REGIONS];
};

/* Each region is digested in chunks, so that a change can be located. */
struct digests {
    uint64_t of[DIGEST_MAX_REGIONS][DIGEST_CHUNKS];
};

/* Where a chunk begins, in 8-byte words. It ends where the next begins. */
PORTABLE uint64_t digest_chunk_start(const struct region *region, uint64_t chunk)
{
    return region->bytes / 8 * chunk / DIGEST_CHUNKS;
}

/* A chunk's digest is the sum of these terms. A change to any one word is sure to change it. */
PORTABLE uint64_t digest_term(const struct region *region, uint64_t word)
{
    return random_bits(((const uint64_t *)region->at)[word], word);
}

/* One output of an override, to compare with the reference's, which has the same layout. */
struct comparison {
    struct ovd_layout layout;
    long long first_row, end_row;
    struct offset_range part; /* the elements to compare, which all lie in those rows */
    int dtype;
    double tolerance, rounding, floor;
    const void *got, *expected;
    uint8_t *flags; /* one for each row */
};

PORTABLE long long compare_tiles_per_row(const struct comparison *comparison)
{
    return (comparison->layout.size[comparison->layout.rank - 1] + COMPARE_TILE_COLUMNS - 1) /
           COMPARE_TILE_COLUMNS;
}

/*
 * Whether a tile is further from the reference's than the tolerance allows. Both sides are rounded,
 * so the largest element may also differ by one unit in the last place.
 */
PORTABLE int compare_tile_differs(const struct comparison *comparison, long long row,
                                  long long tile)
{
    const struct ovd_layout *layout = &comparison->layout;
    long long last = layout->rank - 1, start = ovd_offset(layout, last, row), count = 0;
    double errors = 0, squares = 0, peak = 0;

    for (long long i = tile * COMPARE_TILE_COLUMNS;
         i < layout->size[last] && count < COMPARE_TILE_COLUMNS; i++, count++) {
        long long at = start + i * layout->stride[last];

        if (!offset_range_has(comparison->part, at))
            continue;

        double got = ovd_load(comparison->dtype, comparison->got, at);
        double expected = ovd_load(comparison->dtype, comparison->expected, at);
        if (!isfinite(got) && !isfinite(expected))
            continue;
        if (!isfinite(got - expected))
            return 1;
        errors += (got - expected) * (got - expected);
        squares += expected * expected;
        peak = fabs(expected) > peak ? fabs(expected) : peak;
    }
    return sqrt(errors) > comparison->tolerance * sqrt(squares) + comparison->rounding * peak +
                              comparison->floor * sqrt((double)count);
}
