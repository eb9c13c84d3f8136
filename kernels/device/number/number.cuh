// One element of a tensor, to and from float, chosen by its OVD_ type so that one kernel serves
// every type. Unlike cuda_fp16.h and cuda_bf16.h, it needs none of the toolkit's headers on the
// machine.
#pragma once

#include <ovd_override.h>

template <int TYPE> struct Number {
    float value;

    __device__ float get() const
    {
        return value;
    }

    __device__ void set(float to)
    {
        value = to;
    }
};

template <> struct Number<OVD_F16> {
    unsigned short bits;

    __device__ float get() const
    {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }

    __device__ void set(float to)
    {
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(to));
    }
};

template <> struct Number<OVD_BF16> {
    unsigned short bits;

    __device__ float get() const
    {
        return __uint_as_float(unsigned(bits) << 16);
    }

    __device__ void set(float to)
    {
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(to));
    }
};
