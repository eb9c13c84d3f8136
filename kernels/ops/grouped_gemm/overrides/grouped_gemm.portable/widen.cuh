// Converts e4m3 to f16, which holds every value exactly, so that any GPU's mma can take it.
#pragma once

#include "config.cuh"

// Converts the low (0) or high (1) two of four bytes. sm_80 has no cvt for e4m3.
__device__ inline unsigned widen_pair(unsigned bytes, int half)
{
    constexpr unsigned BOTH = 0x10001, F16_256 = 0x5c00;
    unsigned pair;

    // Extends each byte's sign, so that one shift places both that and the magnitude.
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(bytes), "r"(half ? 0xb3a2 : 0x9180));
    pair = pair << 7 & 0xbf80 * BOTH;
    // Only a NaN, whose magnitude is all ones, carries into the top bit of the exponent.
    pair |= (pair + 0x80 * BOTH) & 0x4000 * BOTH;
    // The exponents' biases differ by 8.
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(F16_256 * BOTH));
    return pair;
}

// A chunk of e4m3 is copied into one half of its 16 bytes. The halves alternate, to use all banks.
__device__ inline unsigned narrow_offset(unsigned line)
{
    return line % 2 * CHUNK;
}

// Converts a stage in place. A thread takes the chunks that it copied, so it needs no barrier.
__device__ inline void widen_stage(Thread thread, unsigned stage)
{
    constexpr int COUNT = (TILE_M + TILE_N) / LINES_PER_PASS, BATCH = 4,
                  PITCH = LINES_PER_PASS * LINE_BYTES;
    static_assert(COUNT % BATCH == 0);
    unsigned line = thread.id / 8, to = stage + chunk_offset(line, thread.id % 8);
    unsigned from = to + narrow_offset(line);

    // Unrolled, it would take as many registers as there are, and at times spill.
#pragma unroll 1
    for (int first = 0; first < COUNT; first += BATCH) {
        unsigned bytes[BATCH][2];
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                         : "=r"(bytes[i][0]), "=r"(bytes[i][1])
                         : "r"(from + (first + i) * PITCH)
                         : "memory");
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to + (first + i) * PITCH),
                         "r"(widen_pair(bytes[i][0], 0)), "r"(widen_pair(bytes[i][0], 1)),
                         "r"(widen_pair(bytes[i][1], 0)), "r"(widen_pair(bytes[i][1], 1))
                         : "memory");
    }
}
