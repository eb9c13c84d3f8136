// A pack is 16 bytes of a tensor in registers: one vectorised load or store. These functions move
// packs, and convert them to and from floats.
#pragma once

#include <ovd_override.h>

struct alignas(16) Pack {
    unsigned word[4];
};

template <int TYPE> constexpr int BYTES = TYPE == OVD_F32 ? 4 : 2;
template <int TYPE> constexpr int PACK_VALUES = sizeof(Pack) / BYTES<TYPE>;

// How far past a 16-byte boundary an address is.
__device__ inline int misalignment(const void *address)
{
    return reinterpret_cast<unsigned long long>(address) % sizeof(Pack);
}

// The 16 bytes that start `shift` bytes into `low` and continue into `high`.
__device__ inline Pack funnel_shift(Pack low, Pack high, int shift)
{
    unsigned words[8];
    Pack pack;

    for (int i = 0; i < 4; i++) {
        words[i] = low.word[i];
        words[i + 4] = high.word[i];
    }
    for (int i = 0; i < 6; i++)
        words[i] = shift & 8 ? words[i + 2] : words[i];
    for (int i = 0; i < 5; i++)
        words[i] = shift & 4 ? words[i + 1] : words[i];
    for (int i = 0; i < 4; i++)
        pack.word[i] = __funnelshift_r(words[i], words[i + 1], shift * 8);
    return pack;
}

// The L2 policy for inputs is evict_last, so that dirty output lines are evicted first, soon after
// they are written. DRAM takes writes in that order about 2% faster.
__device__ inline unsigned long long input_policy()
{
    unsigned long long policy;
    asm("createpolicy.fractional.L2::evict_last.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

// Loads are volatile so that the compiler does not move them: all are issued before the first use.
__device__ inline Pack load(const Pack *from)
{
    Pack pack;
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pack.word[0]), "=r"(pack.word[1]), "=r"(pack.word[2]), "=r"(pack.word[3])
                 : "l"(from));
    return pack;
}

// For data that is read once, and must not push the weight out of L1.
__device__ inline Pack load_once(const Pack *from)
{
    Pack pack;
    asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(pack.word[0]), "=r"(pack.word[1]), "=r"(pack.word[2]), "=r"(pack.word[3])
                 : "l"(from), "l"(input_policy()));
    return pack;
}

__device__ inline void store(Pack *to, Pack pack)
{
    asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(pack.word[0]),
                 "r"(pack.word[1]), "r"(pack.word[2]), "r"(pack.word[3]));
}

// Stops the compiler from keeping a pack's unpacked floats for later, which doubles the registers.
__device__ inline void keep_packed(Pack &pack)
{
    for (unsigned &word : pack.word)
        asm volatile("" : "+r"(word));
}

template <int TYPE> __device__ inline void unpack(const Pack &pack, float *values)
{
    for (int i = 0; i < 4; i++) {
        unsigned word = pack.word[i];
        if constexpr (TYPE == OVD_F32) {
            values[i] = __uint_as_float(word);
        } else if constexpr (TYPE == OVD_BF16) {
            values[2 * i] = __uint_as_float(word << 16);
            values[2 * i + 1] = __uint_as_float(word & 0xffff0000);
        } else {
            asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2;"
                "  cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
                : "=f"(values[2 * i]), "=f"(values[2 * i + 1])
                : "r"(word));
        }
    }
}

template <int TYPE> __device__ inline Pack repack(const float *values)
{
    Pack pack;
    for (int i = 0; i < 4; i++) {
        if constexpr (TYPE == OVD_F32)
            pack.word[i] = __float_as_uint(values[i]);
        else if constexpr (TYPE == OVD_BF16)
            asm("cvt.rn.bf16x2.f32 %0, %1, %2;"
                : "=r"(pack.word[i])
                : "f"(values[2 * i + 1]), "f"(values[2 * i]));
        else
            asm("cvt.rn.f16x2.f32 %0, %1, %2;"
                : "=r"(pack.word[i])
                : "f"(values[2 * i + 1]), "f"(values[2 * i]));
    }
    return pack;
}
