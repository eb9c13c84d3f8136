// Applies e4m3's scales to a warp's sums.
#pragma once

#include "sums.cuh"

// As for an Operand, but "deep" is from one block of terms to the next.
struct Scales {
    const float *data;
    i64 group, wide, deep;
};

struct Scaling {
    Scales a, b;
};

constexpr bool COLUMNS_SHARE_SCALE = SCALING == BLOCK_SCALED && DIVISION != BY_DEPTH;

static_assert(SCALE_BLOCK % STEP == 0 && (!COLUMNS_SHARE_SCALE || SCALE_BLOCK % TILE_N == 0));

// The scales of a warp's rows and columns, for the run that starts `terms_left` from a tile's end.
// To save registers, only one lane holds each until it is needed.
template <int USED> class Factors
{
  public:
    // A tile with no terms reads no scale, so it stays zero whatever they hold. Rows and columns
    // past a tile's end take the scale of its last, and are never stored.
    __device__ Factors(const Scaling &scaling, const Tile &tile, int terms_left)
    {
        if (!FP8 || terms_left == 0)
            return;

        int term = SCALING == BLOCK_SCALED ? tile.first_term + (tile.terms - terms_left) : 0;
        auto read = [&](const Scales &scales, int at) {
            return __ldg(scales.data + tile.group * scales.group + at * scales.wide +
                         term / SCALE_BLOCK * scales.deep);
        };
        Thread thread;

#pragma unroll
        for (int i = 0; i < USED; i += 2) {
            int row = slat_row(thread, i + thread.lane() / 16) + thread.lane() % 16;
            rows[i / 2] = read(scaling.a, tile.row + min(row, tile.rows - 1));
        }
#pragma unroll
        for (int j = 0; j < SPANS; j += 2) {
            int column = min(span_column(thread, j) + thread.lane(), tile.columns - 1);
            columns[j / 2] = read(scaling.b, COLUMNS_SHARE_SCALE ? tile.column / SCALE_BLOCK
                                                                 : tile.column + column);
        }
    }

    // A sum takes its two scales in turn. The compiler would work out their products ahead, and
    // spill.
    __device__ void add(const Sums &sums, Sums &totals) const
    {
        int lane = Thread().lane();
        float of_row[2 * USED];

#pragma unroll
        for (int i = 0; i < 2 * USED; i++)
            of_row[i] = __shfl_sync(ALL_LANES, rows[i / 4], i % 4 * 8 + lane / 4) *
                        (COLUMNS_SHARE_SCALE ? columns[0] : 1);
#pragma unroll
        for (int j = 0; j < 4 * SPANS; j++) {
            int from = j / 2 % 4 * 8 + lane % 4 * 2 + j % 2;
            float of_column =
                COLUMNS_SHARE_SCALE ? 1 : __shfl_sync(ALL_LANES, columns[j / 8], from);
#pragma unroll
            for (int i = 0; i < 2 * USED; i++) {
                int at = i % 2 * 2 + j % 2;
                totals.at[i / 2][j / 2][at] += sums.at[i / 2][j / 2][at] * of_column * of_row[i];
            }
        }
    }

  private:
    static_assert(SPANS % 2 == 0);

    float rows[(USED + 1) / 2] = {}, columns[SPANS / 2] = {};
};
