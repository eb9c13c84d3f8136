// Copies a tensor that has gaps, which may be another tensor's and so must not be written.
#include "ovd_override.h"

extern "C" __global__ void copy_elements(char *to, const char *from,
                                         const __grid_constant__ ovd_layout layout,
                                         long long elements, long long element_bytes)
{
    long long step = static_cast<long long>(gridDim.x) * blockDim.x;

    for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < elements; i += step) {
        long long rest = i, at = 0;
        for (long long d = layout.rank - 1; d > 0; d--) {
            at += rest % layout.size[d] * layout.stride[d];
            rest /= layout.size[d];
        }
        at = (at + rest * layout.stride[0]) * element_bytes;
        for (int byte = 0; byte < element_bytes; byte++)
            to[at + byte] = from[at + byte];
    }
}
