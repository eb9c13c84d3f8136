// How the work is cut. The steps of all tiles, one tile after another, are dealt out in equal
// shares, one to a block. A tile that one block has whole goes straight to the outputs. Otherwise
// each block leaves its part in the workspace, and a second launch adds them in a fixed order. So
// no block waits for another, and it cannot matter which are running.
#pragma once

#include "tiles.h"

using i64 = long long;

struct Outputs {
    float *out;
    i64 row, column;
    float *sqr_sum;
    i64 sqr_row;
};

struct Split {
    Outputs outputs;
    float *workspace;
    unsigned m, n, k;
    unsigned tile_rows; // a multiple of 4
    unsigned steps;     // of a tile, some of which may lie past k
    unsigned share;

    __device__ unsigned tiles() const
    {
        return (m + tile_rows - 1) / tile_rows;
    }

    __device__ int rows_of(unsigned tile) const
    {
        return min(tile_rows, m - tile * tile_rows);
    }

    __device__ unsigned part_floats() const
    {
        return PART_FLOATS(tile_rows, SPANS);
    }

    // A block has at most one part that starts a tile, and one that does not.
    __device__ float *part_of(unsigned block, bool starts_tile) const
    {
        return workspace + (2 * block + starts_tile) * part_floats();
    }
};

// Lets the plan's next launch start early. The last launch must not call this: the caller's next
// kernel may be allowed to start early too, and yet never wait for our results.
__device__ inline void launch_dependents()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A launch may start early, and work out its addresses meanwhile.
__device__ inline void await_earlier_kernel()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
