// Applies e4m3's scales to a warp's accumulators.
#pragma once

#include "accumulators.cuh"

// Strides are as in Operand, except that k_stride is between blocks of SCALE_BLOCK.
struct Scales {
    const float *data;
    i64 group, mn_stride, k_stride;
};

struct Scaling {
    Scales a, b;
};

constexpr bool COLUMNS_SHARE_SCALE = SCALING == BLOCK_SCALED && GROUPING != GROUPED_K;

static_assert(SCALE_BLOCK % TILE_K == 0 && (!COLUMNS_SHARE_SCALE || SCALE_BLOCK % TILE_N == 0));

// The scales of a warp's rows and columns, for the block of k that starts `k_left` before the
// tile's end. To save registers, each scale is held by one lane and shuffled when it is needed.
template <int USED_FRAGS> class ScaleFragment
{
  public:
    // A tile with an empty range of k reads no scale, so it stays zero whatever they hold. Rows and
    // columns past a tile's end take the scale of its last, and are never stored.
    __device__ ScaleFragment(const Scaling &scaling, const Tile &tile, int k_left)
    {
        if (!FP8 || k_left == 0)
            return;

        int k_index = SCALING == BLOCK_SCALED ? tile.k_start + (tile.k_count - k_left) : 0;
        auto read = [&](const Scales &scales, int at) {
            return __ldg(scales.data + tile.group * scales.group + at * scales.mn_stride +
                         k_index / SCALE_BLOCK * scales.k_stride);
        };
        Thread thread;

#pragma unroll
        for (int i = 0; i < USED_FRAGS; i += 2) {
            int row = frag_row(thread, i + thread.lane() / 16) + thread.lane() % 16;
            rows[i / 2] = read(scaling.a, tile.row + min(row, tile.rows - 1));
        }
#pragma unroll
        for (int j = 0; j < FRAGS_N; j += 2) {
            int column = min(frag_column(thread, j) + thread.lane(), tile.columns - 1);
            columns[j / 2] = read(scaling.b, COLUMNS_SHARE_SCALE ? tile.column / SCALE_BLOCK
                                                                 : tile.column + column);
        }
    }

    // Each accumulator is multiplied by its two scales in turn. Given their product, the compiler
    // would compute all the products ahead, and spill.
    __device__ void add(const Accumulators &acc, Accumulators &totals) const
    {
        int lane = Thread().lane();
        float of_row[2 * USED_FRAGS];

#pragma unroll
        for (int i = 0; i < 2 * USED_FRAGS; i++)
            of_row[i] = __shfl_sync(ALL_LANES, rows[i / 4], i % 4 * 8 + lane / 4) *
                        (COLUMNS_SHARE_SCALE ? columns[0] : 1);
#pragma unroll
        for (int j = 0; j < 4 * FRAGS_N; j++) {
            int from = j / 2 % 4 * 8 + lane % 4 * 2 + j % 2;
            float of_column =
                COLUMNS_SHARE_SCALE ? 1 : __shfl_sync(ALL_LANES, columns[j / 8], from);
#pragma unroll
            for (int i = 0; i < 2 * USED_FRAGS; i++) {
                int at = i % 2 * 2 + j % 2;
                totals.at[i / 2][j / 2][at] += acc.at[i / 2][j / 2][at] * of_column * of_row[i];
            }
        }
    }

  private:
    static_assert(FRAGS_N % 2 == 0);

    float rows[(USED_FRAGS + 1) / 2] = {}, columns[FRAGS_N / 2] = {};
};
