// Copies a tensor's elements and skips the gaps between them, which may belong to another tensor.
#include "kernels/contract/portable.h"

extern "C" __global__ void copy_elements(char *to, const char *from,
                                         const __grid_constant__ ovd_layout layout,
                                         long long elements, long long element_bytes)
{
    long long step = static_cast<long long>(gridDim.x) * blockDim.x;

    for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < elements; i += step) {
        long long at = ovd_offset(&layout, layout.rank, i) * element_bytes;
        for (int byte = 0; byte < element_bytes; byte++)
            to[at + byte] = from[at + byte];
    }
}
