// How the work is cut. The steps of all tiles, one tile after another, are dealt out in equal
// shares, one to a block. A tile that one block has whole goes straight to the outputs. Otherwise
// each block leaves its part in the workspace, and a second launch adds them in a fixed order. So
// no block waits for another, and it cannot matter which are running.
#pragma once

#include "tiles.h"

using i64 = long long;

// Where the results of some rows go.
struct Destination {
    float *out;
    i64 row, column;
    float *sqr_sum;
    i64 sqr_row;
};

struct Split {
    Destination outputs;
    float *workspace;
    unsigned m, n, k, tile_rows, share;

    __device__ unsigned steps() const
    {
        return (k + STEP - 1) / STEP;
    }

    __device__ unsigned tiles() const
    {
        return (m + tile_rows - 1) / tile_rows;
    }

    __device__ int rows_of(unsigned tile) const
    {
        return min(tile_rows, m - tile * tile_rows);
    }

    __device__ Destination outputs_of(unsigned tile) const
    {
        Destination to = outputs;

        to.out += tile * tile_rows * to.row;
        to.sqr_sum += tile * tile_rows * to.sqr_row;
        return to;
    }

    // A block has at most one part that starts a tile, and one that does not.
    __device__ float *part_of(unsigned block, bool starts_tile) const
    {
        return workspace + (2 * block + starts_tile) * PART_FLOATS(tile_rows, n);
    }
};

// A launch may start early, and work out its addresses meanwhile.
__device__ inline void await_earlier_kernel()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
#endif
}
