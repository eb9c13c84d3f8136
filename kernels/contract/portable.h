/* Definitions for headers that are compiled both as C and as CUDA. */
#pragma once

#include "ovd_override.h"

/* Part of a tensor: the elements whose offsets from its address are in [first, end). */
struct offset_range {
    long long first, end;
};

#ifdef __CUDACC__
#define PORTABLE __device__ inline

/* ovd_override.h has the same function, but only for C. */
PORTABLE long long ovd_offset(const struct ovd_layout *layout, long long rank, long long index)
{
    long long offset = 0;

    for (long long i = rank - 1; i > 0; i--) {
        offset += index % layout->size[i] * layout->stride[i];
        index /= layout->size[i];
    }
    return rank ? offset + index * layout->stride[0] : 0;
}
#else
#include "ovd_half.h"

#define PORTABLE static inline
#endif

/* Whether the range has any offset from `low` to `high`, both included. */
PORTABLE int offset_range_meets(struct offset_range range, long long low, long long high)
{
    return high >= range.first && low < range.end && range.first < range.end;
}

PORTABLE int offset_range_has(struct offset_range range, long long offset)
{
    return offset >= range.first && offset < range.end;
}
