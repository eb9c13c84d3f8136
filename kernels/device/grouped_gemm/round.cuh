// Rounds fp32 accumulators to the output's dtype.
#pragma once

#include <ovd_override.h>

constexpr int OUT_BYTES = OUT_DTYPE == OVD_F32 ? 4 : 2;

__device__ inline unsigned round_pair(float low, float high)
{
    unsigned pair;

    if (DTYPE == OVD_F16)
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
