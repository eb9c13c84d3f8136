// A fragment is the elements of any tensor in the columns of one pack of x, held in registers. It
// is two packs if the tensor is f32 and x is not, and otherwise one.
#pragma once

#include "thread_map.cuh"

template <int TYPE> struct Fragment {
    static constexpr int PACKS = VALUES / PACK_VALUES<TYPE>;
    static_assert(TYPE == DTYPE || TYPE == OVD_F32, "as the ops' contracts say");

    Pack packs[PACKS];

    __device__ static Fragment from_floats(const float *values)
    {
        Fragment fragment;
        for (int i = 0; i < PACKS; i++)
            fragment.packs[i] = repack<TYPE>(values + i * PACK_VALUES<TYPE>);
        return fragment;
    }

    __device__ void to_floats(float *values) const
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

// An absent tensor has dtype 0. This gives a valid dtype in its place, so that templates compile.
__device__ constexpr int or_dtype(int type)
{
    return type ? type : DTYPE;
}

// Loads `count` elements and fills the rest with zeros. Only the end of a vector needs this, so it
// is a rolled loop, which takes no registers from the common path.
template <int TYPE> __device__ inline Fragment<TYPE> load_elements(const char *from, int count)
{
    Fragment<TYPE> fragment = {};

#pragma unroll 1
    for (int half = min(count, VALUES) * BYTES<TYPE> / 2 - 1; half >= 0; half--) {
        unsigned below = unsigned(reinterpret_cast<const unsigned short *>(from)[half]) << 16;
        for (Pack &pack : fragment.packs) {
            for (unsigned &word : pack.word) {
                unsigned old = word;
                word = __funnelshift_l(below, old, 16);
                below = old;
            }
        }
    }
    return fragment;
}

// Loads the thread's `i`th fragment of a per-column vector, such as the weight. With
// MISALIGNED_VECTORS, the vector need not start on a 16-byte boundary.
template <int TYPE>
__device__ inline Fragment<TYPE> load_columns(const char *vector, const ThreadMap &thread_map,
                                              int i)
{
    constexpr bool WHOLE_PACKS = !MISALIGNED_VECTORS && N % VALUES == 0;
    constexpr int REACH = VALUES + (MISALIGNED_VECTORS ? PACK_VALUES<TYPE> : 0);
    int column = (WHOLE_PACKS ? thread_map.clamped(i) : thread_map.pack(i)) * VALUES;
    int shift = MISALIGNED_VECTORS ? misalignment(vector) : 0;
    const char *from = vector + (thread_map.first_column() + column) * BYTES<TYPE>;
    const Pack *packs = reinterpret_cast<const Pack *>(from - shift);
    Fragment<TYPE> fragment;

    if (!WHOLE_PACKS && !thread_map.has(i, REACH))
        return load_elements<TYPE>(from, thread_map.columns - column);
    for (int k = 0; k < fragment.PACKS; k++)
        fragment.packs[k] = load(packs + k);
    for (int k = 0; MISALIGNED_VECTORS && k < fragment.PACKS; k++)
        fragment.packs[k] = funnel_shift(
            fragment.packs[k], k + 1 < fragment.PACKS ? fragment.packs[k + 1] : load(packs + k + 1),
            shift);
    return fragment;
}
