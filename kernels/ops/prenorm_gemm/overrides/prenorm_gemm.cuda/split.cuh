// How blocks share the work (stream-K). The steps of all tiles, one tile after another, are divided
// into equal ranges, one for each block. A tile that one block computes alone goes straight to the
// outputs. Otherwise each block writes a partial result to the workspace, and a second launch adds
// them in a fixed order. So no block waits for another, and they need not all be resident at once.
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
    unsigned steps;     // in a tile; some may lie past k
    unsigned block_steps;

    __device__ unsigned tiles() const
    {
        return (m + tile_rows - 1) / tile_rows;
    }

    __device__ int rows_of(unsigned tile) const
    {
        return min(tile_rows, m - tile * tile_rows);
    }

    __device__ unsigned partial_floats() const
    {
        return PARTIAL_FLOATS(tile_rows, FRAGS_N);
    }

    // A block has at most one partial result that starts a tile, and one that does not.
    __device__ float *partial_of(unsigned block, bool starts_tile) const
    {
        return workspace + (2 * block + starts_tile) * partial_floats();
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

// A launch may start while the previous kernel is finishing. It must wait here before it accesses
// global memory, except to prefetch.
__device__ inline void await_earlier_kernel()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
