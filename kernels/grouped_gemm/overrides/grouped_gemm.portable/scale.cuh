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

// Scales the sums of each block of a tile's terms, and totals them. With ROW_SCALED, all its terms
// are one block. To save registers, only one lane holds each scale until it is needed.
template <int USED> class Scaler
{
  public:
    // A tile with no terms reads no scale, so it stays zero whatever they hold.
    __device__ Scaler(const Scaling &scaling, const Tile &tile) : scaling(scaling), tile(tile)
    {
        if (FP8 && tile.terms > 0)
            load(tile.first_term);
    }

    // Starts the sums afresh if another block follows.
    __device__ void end_step(int terms_left, Sums &sums)
    {
        unsigned done = unsigned(tile.terms) - terms_left;

        if (terms_left > 0 && done % SCALE_BLOCK == 0) {
            add(sums);
            sums = {};
            load(tile.first_term + done);
        }
    }

    // Replaces the last block's sums with the totals.
    __device__ void finish(Sums &sums)
    {
        add(sums);
        sums = totals;
    }

  private:
    static_assert(SPANS % 2 == 0);

    const Scaling &scaling;
    const Tile &tile;
    float rows[(USED + 1) / 2] = {}, columns[SPANS / 2] = {};
    Sums totals = {};

    // Rows and columns past the tile's end take the scale of its last, and are never stored.
    __device__ void load(unsigned term)
    {
        auto read = [&](const Scales &scales, int at) {
            return __ldg(scales.data + tile.group * scales.group + at * scales.wide +
                         (SCALING == BLOCK_SCALED ? term / SCALE_BLOCK * scales.deep : 0));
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

    __device__ void add(const Sums &sums)
    {
        int lane = Thread().lane();
        float of_row[2 * USED];

#pragma unroll
        for (int i = 0; i < 2 * USED; i++)
            of_row[i] = __shfl_sync(ALL_LANES, rows[i / 4], i % 4 * 8 + lane / 4);
#pragma unroll
        for (int j = 0; j < 4 * SPANS; j++) {
            int from = j / 2 % 4 * 8 + lane % 4 * 2 + j % 2;
            float of_column =
                COLUMNS_SHARE_SCALE ? columns[0] : __shfl_sync(ALL_LANES, columns[j / 8], from);
#pragma unroll
            for (int i = 0; i < 2 * USED; i++) {
                int at = i % 2 * 2 + j % 2;
                totals.at[i / 2][j / 2][at] += sums.at[i / 2][j / 2][at] * (of_row[i] * of_column);
            }
        }
    }
};
