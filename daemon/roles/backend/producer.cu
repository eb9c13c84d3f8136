// The slow producer: a kernel that lets the next one start early, and writes its operands late.
#include "daemon/roles/backend/producer.h"

// Flips bits in every word of the regions. A second run puts them back.
extern "C" __global__ void flip_late(const __grid_constant__ produced_memory memory,
                                     long long delay_cycles)
{
    // Every float changes by orders of magnitude, and a zero becomes large.
    constexpr uint64_t FLIPPED = 0x5b5b5b5b5b5b5b5bULL;

#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
    for (long long start = clock64(); clock64() - start < delay_cycles;)
        __nanosleep(1000);
    for (int buffer = 0; buffer < PRODUCER_MAX_BUFFERS; buffer++) {
        uint64_t *words = memory.words[buffer], count = memory.counts[buffer];

#pragma unroll 4
        for (uint64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count;
             i += gridDim.x * blockDim.x)
            words[i] ^= FLIPPED;
    }
}
