/* The sums that an exam does where the tensors lie, a piece at a time. C and CUDA. */
#pragma once

#include "kernels/check/fill_pattern.h"

#define DIGEST_CHUNKS 256
#define DIGEST_MAX_REGIONS 17
#define SCREEN_COLUMNS 64

/* Both are multiples of 8. */
struct region {
    char *at;
    uint64_t bytes;
};

struct regions {
    struct region each[DIGEST_MAX_REGIONS];
};

struct digests {
    uint64_t of[DIGEST_MAX_REGIONS][DIGEST_CHUNKS];
};

/* Where a chunk begins, in words. It ends where the next begins. */
PORTABLE uint64_t digest_chunk_start(const struct region *region, uint64_t chunk)
{
    return region->bytes / 8 * chunk / DIGEST_CHUNKS;
}

/* A chunk's digest is the sum of these, so a change to any one word is sure to change it. */
PORTABLE uint64_t digest_term(const struct region *region, uint64_t word)
{
    return random_bits(((const uint64_t *)region->at)[word], word);
}

/* An output, and the reference's in the same layout. */
struct screening {
    struct ovd_layout layout;
    long long first_row, end_row;
    struct offset_range part; /* the elements to compare, which all lie in those rows */
    int dtype;
    double tolerance, rounding, floor;
    const void *got, *expected;
    uint8_t *flags; /* one for each row */
};

PORTABLE long long screen_tiles_per_row(const struct screening *screening)
{
    return (screening->layout.size[screening->layout.rank - 1] + SCREEN_COLUMNS - 1) /
           SCREEN_COLUMNS;
}

/* Both sides are rounded, so the largest element may be one step apart and still be right. */
PORTABLE int screen_doubts(const struct screening *screening, long long row, long long tile)
{
    const struct ovd_layout *layout = &screening->layout;
    long long last = layout->rank - 1, start = ovd_offset(layout, last, row), count = 0;
    double errors = 0, squares = 0, peak = 0;

    for (long long i = tile * SCREEN_COLUMNS; i < layout->size[last] && count < SCREEN_COLUMNS;
         i++, count++) {
        long long at = start + i * layout->stride[last];

        if (!offset_range_has(screening->part, at))
            continue;

        double got = ovd_load(screening->dtype, screening->got, at);
        double expected = ovd_load(screening->dtype, screening->expected, at);
        if (!isfinite(got) && !isfinite(expected))
            continue;
        if (!isfinite(got - expected))
            return 1;
        errors += (got - expected) * (got - expected);
        squares += expected * expected;
        peak = fabs(expected) > peak ? fabs(expected) : peak;
    }
    return sqrt(errors) > screening->tolerance * sqrt(squares) + screening->rounding * peak +
                              screening->floor * sqrt((double)count);
}
