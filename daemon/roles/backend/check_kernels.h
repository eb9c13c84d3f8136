/*
 * Digests and comparisons of tensors, computed on the device that holds them. Both back ends use
 * these functions, so this header is for C and CUDA.
 */
#pragma once

#include <float.h>

#include "kernels/check/fill_pattern.h"

#define DIGEST_CHUNKS 256
#define DIGEST_MAX_REGIONS 17
#define COMPARE_TILE_COLUMNS 64

/* On a GPU, a warp fills or compares this many elements of a row at a time. */
#define WARP_PIECE_COLUMNS (16 * COMPARE_TILE_COLUMNS)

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

/* The most that an element differs by: shares of itself and of its tile's largest, and a floor. */
struct margin {
    float relative, of_peak, floor;
};

/*
 * One output of an override, to compare with the reference's, which has the same layout. Both are
 * rounded, so an element that differs is one of two kinds. It is *flipped* if it may have been
 * close and rounded the other way. It is *far* if it cannot. A correct kernel flips few elements,
 * and one with a bias flips many.
 */
struct comparison {
    struct ovd_layout layout;
    long long first_row, end_row;
    struct offset_range part; /* the elements to compare, which all lie in those rows */
    int dtype;
    struct margin same, flipped;
    float largest;  /* finite value, from which a flip overflows */
    int most_flips; /* a tile with more makes its row far */
    const void *got, *expected;
    uint8_t *flags; /* for each row, its kinds of difference */
};

enum { COMPARE_FLIPPED = 1, COMPARE_FAR = 2 };

/* Counts from one comparison. The code for a row's ends is often separate, so they count apart. */
struct differences {
    unsigned long long far_tiles, flips, first_column_flips, last_column_flips;
};

/*
 * The first column that counts towards the peak of the tile that starts at `first`. A short tile at
 * the end of a row borrows columns, since a few sums may all cancel.
 */
PORTABLE long long compare_window(long long first, long long columns)
{
    long long last_whole = columns > COMPARE_TILE_COLUMNS ? columns - COMPARE_TILE_COLUMNS : 0;

    return first < last_whole ? first : last_whole;
}

PORTABLE float compare_size(float value)
{
    return fabsf(value) <= FLT_MAX ? fabsf(value) : 0;
}

/* 0, COMPARE_FLIPPED or COMPARE_FAR. Any two values that are not finite are the same. */
PORTABLE int compare_element(const struct comparison *comparison, float got, float expected,
                             float peak)
{
    struct margin same = comparison->same, flipped = comparison->flipped;
    int got_finite = fabsf(got) <= FLT_MAX, expected_finite = fabsf(expected) <= FLT_MAX;
    float difference = fabsf(got - expected);
    float size = fabsf(got) > fabsf(expected) ? fabsf(got) : fabsf(expected);
    int beyond_same = difference > same.relative * size + same.of_peak * peak + same.floor;
    int beyond_flipped =
        difference > flipped.relative * size + flipped.of_peak * peak + flipped.floor;
    int overflows = compare_size(got) + compare_size(expected) >= comparison->largest;

    return (got_finite ^ expected_finite) * (overflows ? COMPARE_FLIPPED : COMPARE_FAR) +
           (got_finite & expected_finite) * (beyond_same + beyond_flipped);
}
