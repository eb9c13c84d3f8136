#include "daemon/roles/backend/host_compare.h"

#include <stdbool.h>
#include <sys/param.h>

#define TILE COMPARE_TILE_COLUMNS

struct row {
    long long start, stride, columns;
};

/* Loads a tile from `column` on. What is past the row's end or outside the part reads as zero. */
static void load_tile(const struct comparison *comparison, const void *data, struct row row,
                      long long column, float *restrict values)
{
    long long at = row.start + column * row.stride;
    bool whole = row.stride == 1 && column + TILE <= row.columns &&
                 offset_range_has(comparison->part, at) &&
                 offset_range_has(comparison->part, at + TILE - 1);

    if (whole && comparison->dtype == OVD_F32) {
        memcpy(values, (const float *)data + at, TILE * sizeof *values);
        return;
    }
    for (int i = 0; i < TILE; i++, at += row.stride) {
        bool inside = column + i < row.columns && offset_range_has(comparison->part, at);

        values[i] = inside ? ovd_load(comparison->dtype, data, at) : 0;
    }
}

/* A quick test, which may say no though they are. */
static bool has_same_bits(const struct comparison *comparison, struct row row, long long first,
                          long long count)
{
    long long at = row.start + first, bytes = ovd_dtype_bytes(comparison->dtype);

    return row.stride == 1 && offset_range_has(comparison->part, at) &&
           offset_range_has(comparison->part, at + count - 1) &&
           !memcmp((const char *)comparison->got + at * bytes,
                   (const char *)comparison->expected + at * bytes, (size_t)(count * bytes));
}

/* Returns the tile's kinds of difference. Its loops have a constant length, to be vectorised. */
static int compare_tile(const struct comparison *comparison, struct row row, long long first,
                        struct differences *found)
{
    long long window = compare_window(first, row.columns);
    float got[TILE], expected[TILE];
    int kinds[TILE], flips = 0, all = 0;
    int32_t peak = 0; /* the bits of a positive float, which sort as it does */

    load_tile(comparison, comparison->got, row, window, got);
    load_tile(comparison, comparison->expected, row, window, expected);
    for (int i = 0; i < TILE; i++)
        peak = MAX(peak, (int32_t)ovd_float_to_bits(compare_size(expected[i])));
    for (int i = 0; i < TILE; i++)
        kinds[i] =
            compare_element(comparison, got[i], expected[i], ovd_float_from_bits((uint32_t)peak));
    memset(kinds, 0, (size_t)(first - window) * sizeof *kinds);
    for (int i = 0; i < TILE; i++) {
        flips += kinds[i] == COMPARE_FLIPPED;
        all |= kinds[i];
    }
    all |= flips > comparison->most_flips ? COMPARE_FAR : 0;
    found->far_tiles += (all & COMPARE_FAR) != 0;
    found->flips += (unsigned)flips;
    found->first_column_flips += first == 0 && kinds[0] == COMPARE_FLIPPED;
    found->last_column_flips +=
        first + TILE >= row.columns && kinds[row.columns - 1 - window] == COMPARE_FLIPPED;
    return all;
}

struct differences host_compare(const struct comparison *comparison)
{
    const struct ovd_layout *layout = &comparison->layout;
    long long last = layout->rank - 1;
    struct differences found = {0};

    for (long long number = comparison->first_row; number < comparison->end_row; number++) {
        struct row row = {ovd_offset(layout, last, number), layout->stride[last],
                          layout->size[last]};

        for (long long first = 0; first < row.columns; first += TILE) {
            if (!has_same_bits(comparison, row, first, MIN(TILE, row.columns - first)))
                comparison->flags[number] |= (uint8_t)compare_tile(comparison, row, first, &found);
        }
    }
    return found;
}
