/* f16, bf16 and e4m3 in C, for host kernels. No branches, so loops over these vectorise. */
#ifndef OVD_HALF_H
#define OVD_HALF_H

#include <stdint.h>
#include <string.h>

#include "ovd_override.h"

static inline float ovd_float_from_bits(uint32_t bits)
{
    float value;

    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t ovd_float_to_bits(float value)
{
    uint32_t bits;

    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline uint32_t ovd_select(int condition, uint32_t yes, uint32_t no)
{
    uint32_t mask = -(uint32_t)condition;

    return (yes & mask) | (no & ~mask);
}

static inline float ovd_from_bf16(uint16_t half)
{
    return ovd_float_from_bits((uint32_t)half << 16);
}

/* Rounds to nearest even, like ovd_to_f16. */
static inline uint16_t ovd_to_bf16(float value)
{
    uint32_t bits = ovd_float_to_bits(value);
    uint32_t rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;

    return (uint16_t)ovd_select((bits & 0x7fffffff) > 0x7f800000, 0x7fff, rounded);
}

static inline float ovd_from_f16(uint16_t half)
{
    uint32_t magnitude = half & 0x7fffU;
    uint32_t normal = (magnitude << 13) + ((127U - 15) << 23);
    uint32_t tiny = ovd_float_to_bits((float)(int32_t)magnitude * 0x1p-24F);
    uint32_t bits = ovd_select(magnitude < 0x400, tiny, normal);

    bits |= ovd_select(magnitude >= 0x7c00, 0x7f800000, 0);
    return ovd_float_from_bits(bits | (half & 0x8000U) << 16);
}

static inline uint16_t ovd_to_f16(float value)
{
    uint32_t bits = ovd_float_to_bits(value);
    uint32_t magnitude = bits & 0x7fffffff;
    uint32_t normal = (magnitude - ((127U - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    /* Floats just above one half are 2^-24 apart, as f16's subnormals are: the adder rounds. */
    uint32_t tiny = ovd_float_to_bits(ovd_float_from_bits(magnitude) + 0.5F) - 0x3f000000;
    uint32_t half = ovd_select(magnitude < (127U - 14) << 23, tiny, normal);

    half = ovd_select(magnitude >= (127U + 16) << 23, 0x7c00, half);
    half = ovd_select(magnitude > 0x7f800000, 0x7e00, half);
    return (uint16_t)(half | (bits >> 16 & 0x8000));
}

/* e4m3 has no infinities. Its largest value is 448, and the code after that is NaN. */
static inline float ovd_from_e4m3(uint8_t byte)
{
    uint32_t magnitude = byte & 0x7fU;
    uint32_t normal = (magnitude << 20) + ((127U - 7) << 23);
    uint32_t tiny = ovd_float_to_bits((float)(int32_t)magnitude * 0x1p-9F);
    uint32_t bits = ovd_select(magnitude < 8, tiny, normal);

    bits |= ovd_select(magnitude == 0x7f, 0x7fc00000, 0);
    return ovd_float_from_bits(bits | (byte & 0x80U) << 24);
}

/* Rounds to nearest even. What is too large becomes NaN. */
static inline uint8_t ovd_to_e4m3(float value)
{
    uint32_t bits = ovd_float_to_bits(value);
    uint32_t magnitude = bits & 0x7fffffff;
    uint32_t normal = (magnitude - ((127U - 7) << 23) + 0x7ffff + (magnitude >> 20 & 1)) >> 20;
    /* Floats just above 2^14 are 2^-9 apart, as e4m3's subnormals are. */
    uint32_t tiny = ovd_float_to_bits(ovd_float_from_bits(magnitude) + 0x1p14F) - 0x46800000;
    uint32_t byte = ovd_select(magnitude < (127U - 6) << 23, tiny, normal);

    return (uint8_t)(ovd_select(byte > 0x7f, 0x7f, byte) | (bits >> 24 & 0x80));
}

/* Element `index` of an array of any dtype but i32. The tests fold away for a constant dtype. */
static inline float ovd_load(int dtype, const void *data, int64_t index)
{
    if (dtype == OVD_F32)
        return ((const float *)data)[index];
    if (dtype == OVD_E4M3)
        return ovd_from_e4m3(((const uint8_t *)data)[index]);
    uint16_t half = ((const uint16_t *)data)[index];
    return dtype == OVD_F16 ? ovd_from_f16(half) : ovd_from_bf16(half);
}

static inline void ovd_store(int dtype, void *data, int64_t index, float value)
{
    if (dtype == OVD_F32)
        ((float *)data)[index] = value;
    else if (dtype == OVD_E4M3)
        ((uint8_t *)data)[index] = ovd_to_e4m3(value);
    else
        ((uint16_t *)data)[index] = dtype == OVD_F16 ? ovd_to_f16(value) : ovd_to_bf16(value);
}

/* What a value becomes when it is stored as `dtype`. */
static inline float ovd_round(int dtype, float value)
{
    if (dtype == OVD_F32)
        return value;
    if (dtype == OVD_E4M3)
        return ovd_from_e4m3(ovd_to_e4m3(value));
    return dtype == OVD_F16 ? ovd_from_f16(ovd_to_f16(value)) : ovd_from_bf16(ovd_to_bf16(value));
}

#endif /* OVD_HALF_H */
