// The elements of any tensor that go with one pack of x: two packs, if it is f32 and x is not.
#pragma once

#include "seat.cuh"

template <int TYPE> struct Group {
    static constexpr int PACKS = VALUES / PACK_VALUES<TYPE>;
    static_assert(TYPE == DTYPE || TYPE == OVD_F32, "as the ops' contracts say");

    Pack packs[PACKS];

    __device__ static Group of(const float *values)
    {
        Group group;
        for (int i = 0; i < PACKS; i++)
            group.packs[i] = repack<TYPE>(values + i * PACK_VALUES<TYPE>);
        return group;
    }

    __device__ void spread(float *values) const
    {
        for (int i = 0; i < PACKS; i++)
            unpack<TYPE>(packs[i], values + i * PACK_VALUES<TYPE>);
    }

    __device__ void stay_packed()
    {
        for (Pack &pack : packs)
            keep_packed(pack);
    }
};

// The dtype to declare an optional tensor with, given its dtype or 0.
__device__ constexpr int or_dtype(int type)
{
    return type ? type : DTYPE;
}

// Zeros stand for the elements past the first `count`, which are not read. Only a vector's end
// comes here, so it is a loop, which costs the other threads no registers.
template <int TYPE> __device__ inline Group<TYPE> load_elements(const char *from, int count)
{
    Group<TYPE> group = {};

#pragma unroll 1
    for (int half = min(count, VALUES) * BYTES<TYPE> / 2 - 1; half >= 0; half--) {
        unsigned below = unsigned(reinterpret_cast<const unsigned short *>(from)[half]) << 16;
        for (Pack &pack : group.packs) {
            for (unsigned &word : pack.word) {
                unsigned old = word;
                word = __funnelshift_l(below, old, 16);
                below = old;
            }
        }
    }
    return group;
}

// The thread's `i`th group of a vector with an element for each column, such as the weight.
// SHIFTED_VECTORS says that it may not start on a 16-byte boundary.
template <int TYPE>
__device__ inline Group<TYPE> load_columns(const char *vector, const Seat &seat, int i)
{
    constexpr bool WHOLE_PACKS = !SHIFTED_VECTORS && N % VALUES == 0;
    constexpr int REACH = VALUES + (SHIFTED_VECTORS ? PACK_VALUES<TYPE> : 0);
    int column = (WHOLE_PACKS ? seat.clamped(i) : seat.pack(i)) * VALUES;
    int shift = SHIFTED_VECTORS ? shift_of(vector) : 0;
    const char *from = vector + (seat.first_column() + column) * BYTES<TYPE>;
    const Pack *packs = reinterpret_cast<const Pack *>(from - shift);
    Group<TYPE> group;

    if (!WHOLE_PACKS && !seat.has(i, REACH))
        return load_elements<TYPE>(from, seat.columns - column);
    for (int k = 0; k < group.PACKS; k++)
        group.packs[k] = load(packs + k);
    for (int k = 0; SHIFTED_VECTORS && k < group.PACKS; k++)
        group.packs[k] = straddle(
            group.packs[k], k + 1 < group.PACKS ? group.packs[k + 1] : load(packs + k + 1), shift);
    return group;
}
