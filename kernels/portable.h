/* For headers that are compiled both as C and as CUDA. */
#pragma once

#include "ovd_override.h"

#ifdef __CUDACC__
#define PORTABLE __device__ inline

/* As in ovd_override.h, whose functions are for C alone. */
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
