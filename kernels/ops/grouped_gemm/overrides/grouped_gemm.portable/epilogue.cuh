// The epilogue: writes a warp's accumulators to the output, straight from registers.
#pragma once

#include "accumulators.cuh"
#include "round.cuh"

// Four lanes each hold one pair of columns from each of four mma tiles. Afterwards each lane holds
// one mma tile's four pairs, which are contiguous in out.
__device__ inline void transpose_pairs(int lane, unsigned (&pairs)[4])
{
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2) {
        bool upper = lane & bit;
#pragma unroll
        for (int i = 0; i < 4; i++) {
            if (i & bit)
                continue;
            unsigned got = __shfl_xor_sync(ALL_LANES, upper ? pairs[i] : pairs[i + bit], bit);
            pairs[i] = upper ? got : pairs[i];
            pairs[i + bit] = upper ? pairs[i + bit] : got;
        }
    }
}

// A lane's two rows of one M fragment, each addressed at the warp's first column.
struct Rows {
    char *start[2];
    bool wanted[2];
    int lane;

    __device__ Rows(const Output &out, const Tile &tile, Thread thread, int m_frag)
        : lane(thread.lane())
    {
        for (int half = 0; half < 2; half++) {
            int row = frag_row(thread, m_frag) + half * 8 + lane / 4;
            i64 at = tile.group * out.group + (i64(tile.row) + row) * out.row +
                     (i64(tile.column) + frag_column(thread, 0)) * out.column;
            start[half] = static_cast<char *>(out.data) + at * OUT_BYTES;
            wanted[half] = row >= tile.skipped_rows && row < tile.rows;
        }
    }
};

using FragAccumulators = float[2 * FRAGS_N][4];

__device__ inline void store_chunks(const Rows &rows, int columns, const FragAccumulators &acc)
{
    static_assert(FRAGS_N % 2 == 0);
#pragma unroll
    for (int i = 0; i < FRAGS_N; i++) {
        int half = i % 2, first = i / 2 * 4, column = (first + rows.lane % 4) * CHUNK;
        unsigned pairs[4];
#pragma unroll
        for (int j = 0; j < 4; j++)
            pairs[j] = round_pair(acc[first + j][2 * half], acc[first + j][2 * half + 1]);
        transpose_pairs(rows.lane, pairs);
        if (rows.wanted[half] && column < columns)
            *reinterpret_cast<uint4 *>(rows.start[half] + column * OUT_BYTES) =
                make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
    }
}

// A predicated load. The compiler would branch round each load, and so wait for them one by one.
__device__ inline float2 load_if(bool wanted, const float2 *from)
{
    float2 pair = {};

    asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.v2.f32 {%0, %1}, [%2]; }"
                 : "+f"(pair.x), "+f"(pair.y)
                 : "l"(from), "r"(int(wanted))
                 : "memory");
    return pair;
}

__device__ inline void store_float_pairs(const Rows &rows, int columns, const FragAccumulators &acc)
{
    int first = rows.lane % 4 * 2;
    auto at = [&](int i) {
        return reinterpret_cast<float2 *>(rows.start[i % 2]) + first / 2 + i / 2 * 4;
    };
    auto wanted = [&](int i) { return rows.wanted[i % 2] && i / 2 * 8 < columns - first; };
    float2 old[4 * FRAGS_N];

#pragma unroll
    for (int i = 0; ACCUMULATE && i < 4 * FRAGS_N; i++)
        old[i] = load_if(wanted(i), at(i));
#pragma unroll
    for (int i = 0; i < 4 * FRAGS_N; i++) {
        float low = acc[i / 2][i % 2 * 2], high = acc[i / 2][i % 2 * 2 + 1];
        float2 pair =
            ACCUMULATE ? make_float2(old[i].x + low, old[i].y + high) : make_float2(low, high);
        if (wanted(i))
            *at(i) = pair;
    }
}

__device__ inline void store_element(char *to, float sum)
{
    if (OUT_DTYPE != OVD_F32)
        *reinterpret_cast<unsigned short *>(to) = round_pair(sum, 0);
    else if (ACCUMULATE)
        *reinterpret_cast<float *>(to) += sum;
    else
        *reinterpret_cast<float *>(to) = sum;
}

__device__ inline void store_elements(const Rows &rows, i64 stride, int columns,
                                      const FragAccumulators &acc)
{
    int first = rows.lane % 4 * 2;

#pragma unroll
    for (int half = 0; half < 2; half++) {
        char *to = rows.start[half] + first * stride * OUT_BYTES;
#pragma unroll
        for (int i = 0; i < 4 * FRAGS_N; i++) {
            if (rows.wanted[half] && i / 2 * 8 + i % 2 < columns - first)
                store_element(to, acc[i / 2][2 * half + i % 2]);
            to += (i % 2 ? 7 : 1) * stride * OUT_BYTES;
            pin_pointer(to);
        }
    }
}

__device__ inline void store(const Output &out, const Tile &tile, const Accumulators &acc)
{
    i64 addresses =
        reinterpret_cast<i64>(out.data) | (out.group | out.row | tile.columns) * OUT_BYTES;
    bool vectorised = out.column == 1 && addresses % (OUT_DTYPE == OVD_F32 ? 8 : 16) == 0;
    Thread thread;
    int columns = tile.columns - frag_column(thread, 0);

#pragma unroll
    for (int m_frag = 0; m_frag < FRAGS_M; m_frag++) {
        Rows rows(out, tile, thread, m_frag);

        if (frag_row(thread, m_frag) >= tile.rows)
            break;
        if (!vectorised)
            store_elements(rows, out.column, columns, acc.at[m_frag]);
        else if constexpr (OUT_DTYPE == OVD_F32)
            store_float_pairs(rows, columns, acc.at[m_frag]);
        else
            store_chunks(rows, columns, acc.at[m_frag]);
    }
}
