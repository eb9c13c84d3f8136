#include "daemon/roles/checked_run/suspects.h"

#include "kernels/contract/dtype.h"

/* Flips are no proof, since equal values flip together. This many rows with flips are checked. */
#define SAMPLED_ROWS 16

/* How many standard deviations a count of flips may lie above its mean. */
#define DEVIATIONS 4

/* Truncation flips half of a tile, and a second rounding a quarter. */
#define TILE_FLIPS (COMPARE_TILE_COLUMNS / 4)

/* The share of elements that a correct kernel flips at most: its noise over the coarsest step. */
static double flip_rate(int dtype, struct op_noise noise)
{
    double step = fmax(dtype_step(dtype), noise.rounded_to ? dtype_step(noise.rounded_to) : 0);

    return fmin((noise.relative + 2 * noise.of_peak) / step, 1);
}

void suspects_set_margins(struct comparison *comparison, struct op_noise noise)
{
    int dtype = comparison->dtype, inner = noise.rounded_to;
    struct margin *flipped = &comparison->flipped;

    *flipped = comparison->same =
        (struct margin){(float)noise.relative, (float)noise.of_peak, (float)dtype_floor(dtype)};
    flipped->relative += (float)dtype_step(dtype);
    /* A flip on the way is magnified by the factors after it, and survives a sum that cancels. */
    if (inner) {
        *(noise.of_peak > 0 ? &flipped->of_peak : &flipped->relative) +=
            2 * (float)dtype_step(inner);
        flipped->floor += 4 * (float)dtype_floor(inner);
    }
    comparison->largest = (float)dtype_max(dtype);
    comparison->most_flips = TILE_FLIPS + (int)(COMPARE_TILE_COLUMNS * flip_rate(dtype, noise));
}

static bool exceeds(unsigned long long flips, double mean)
{
    return (double)flips > mean + DEVIATIONS * sqrt(mean);
}

bool suspects_flip_too_often(const struct comparison *comparison, struct op_noise noise,
                             struct differences found)
{
    double in_column =
        (double)(comparison->end_row - comparison->first_row) * flip_rate(comparison->dtype, noise);
    double in_all = in_column * (double)ovd_columns(&comparison->layout) * (1 - noise.exact_share);

    return exceeds(found.flips, in_all) || exceeds(found.first_column_flips, in_column) ||
           exceeds(found.last_column_flips, in_column);
}

void suspects_choose(uint8_t *flags, int64_t rows, bool with_flips)
{
    int64_t flipped = 0, seen = 0;

    for (int64_t row = 0; row < rows; row++)
        flipped += flags[row] == COMPARE_FLIPPED;
    for (int64_t row = 0; row < rows; row++) {
        /* The sample is spread evenly, and ends with the last such row. */
        if (flags[row] == COMPARE_FLIPPED)
            flags[row] = with_flips && ++seen * SAMPLED_ROWS % flipped < SAMPLED_ROWS;
    }
}
