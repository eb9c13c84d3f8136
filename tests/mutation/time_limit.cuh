// Included by every CUDA mutant and its original, so that a kernel which hangs ends by itself.
#pragma once

// `began` is 0 until the first call. The clock also runs while other processes have the GPU.
// __trap() would give the caller's loop a second exit, which keeps it from being unrolled.
__device__ inline void trap_if_late(long long &began)
{
    asm volatile("{ .reg .s64 now; .reg .pred test;\n"
                 "mov.u64 now, %%globaltimer;\n"
                 "setp.eq.s64 test, %0, 0;\n"
                 "@test mov.s64 %0, now;\n"
                 "sub.s64 now, now, %0;\n"
                 "setp.gt.s64 test, now, %1;\n"
                 "@test trap; }"
                 : "+l"(began)
                 : "l"(TIME_LIMIT_NS));
}

// The first turns do not read the clock, so nothing is left of this in a loop whose count is a
// small constant.
template <unsigned FREE_TURNS> struct LoopLimit {
    unsigned turns = 0;
    long long began = 0;

    __device__ constexpr void next_turn()
    {
        if (++turns > FREE_TURNS)
            trap_if_late(began);
    }
};

#if HAS_NAMED_BARRIERS
// In global memory, which starts as zeros and moves nothing in shared memory. A count only grows.
__device__ unsigned long long barrier_arrivals[MAX_BLOCKS][16];

// Stands in for bar.sync, which waits for ever if one of its threads does not come.
__device__ inline void limited_barrier(unsigned id, unsigned threads)
{
    unsigned long long *arrivals = &barrier_arrivals[blockIdx.x][id % 16];
    LoopLimit<8> limit;

    __threadfence_block();
    unsigned long long all = (atomicAdd(arrivals, 1ull) / threads + 1) * threads;
    while (*static_cast<volatile unsigned long long *>(arrivals) < all)
        limit.next_turn();
    __threadfence_block();
    __syncwarp();
}
#endif
