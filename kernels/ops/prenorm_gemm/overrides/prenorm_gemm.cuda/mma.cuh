// One step of a tile, from shared memory through the tensor cores into a warp's accumulators.
//
// The warps form K_SLICES sets, each of which takes its own slice of the step along k. The warps of
// a set take alternate M fragments of 16 rows. So a warp reads and rounds each element of b once
// for several fragments.
#pragma once

#include "prefetch.cuh"

constexpr int SLICE_WARPS = WARPS / K_SLICES, FRAGS_M = MAX_TILE_M / 16 / SLICE_WARPS;
constexpr int K_BLOCK = 32, K_BLOCKS = TILE_K / K_BLOCK / K_SLICES;

static_assert(K_BLOCKS * K_BLOCK * K_SLICES == TILE_K && FRAGS_M * 16 * SLICE_WARPS == MAX_TILE_M);

// In an M fragment, a lane has row lane / 4 and the row 8 below. For each it holds two adjacent
// columns of every N fragment, and the sum of squares over a quarter of k.
struct FragAccumulators {
    float products[FRAGS_N][4], squares[2];
};

using Accumulators = FragAccumulators[FRAGS_M];

__device__ inline int own_k_slice()
{
    return threadIdx.x / 32 % K_SLICES;
}

__device__ inline int first_row(int m_frag)
{
    return (m_frag * SLICE_WARPS + threadIdx.x / 32 / K_SLICES) * 16;
}

// Rounds to nearest. mma itself would truncate, which biases every sum.
__device__ inline unsigned round_to_tf32(float value)
{
    unsigned rounded;

#if __CUDA_ARCH__ >= 900
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
#else
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(value));
#endif
    return rounded;
}

__device__ inline void mma(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1)
{
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Any order along k will do if a and b agree, so a lane takes eight adjacent elements: those that
// match `chunk` of a's row.
__device__ inline void read_b(unsigned (&b)[8], const char *stage, int n_frag, unsigned chunk)
{
    unsigned row = n_frag * MMA_N + threadIdx.x % 32 / 4;

#pragma unroll
    for (int half = 0; half < 2; half++) {
        float4 four = *reinterpret_cast<const float4 *>(stage + A_BYTES +
                                                        chunk_offset<4>(row, 2 * chunk + half));
        float values[] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int i = 0; i < 4; i++)
            b[4 * half + i] = round_to_tf32(values[i]);
    }
}

// Loads a's operands for four mmas, and adds their squares to `squares`.
__device__ inline void read_a(unsigned (&a)[4][4], float (&squares)[2], const char *stage,
                              int m_frag, unsigned chunk)
{
#pragma unroll
    for (int half = 0; half < 2; half++) {
        unsigned row = first_row(m_frag) + 8 * half + threadIdx.x % 32 / 4;
        uint4 four = *reinterpret_cast<const uint4 *>(stage + chunk_offset<2>(row, chunk));
        unsigned pairs[] = {four.x, four.y, four.z, four.w};
        float sum = 0;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            unsigned widened = i % 2 ? pairs[i / 2] & 0xffff0000 : pairs[i / 2] << 16;

            a[i / 2][i % 2 * 2 + half] = widened;
            sum += __uint_as_float(widened) * __uint_as_float(widened);
        }
        squares[half] += sum;
    }
}

// Each k block is summed from zero and then added in fp32, because the tensor cores truncate each
// addition and a long sum would drift.
__device__ inline void add_k_block(Accumulators &sums, const char *stage, unsigned chunk)
{
    unsigned a[4][4], b[FRAGS_N][8];

#pragma unroll
    for (int m_frag = 0; m_frag < FRAGS_M; m_frag++) {
        read_a(a, sums[m_frag].squares, stage, m_frag, chunk);
#pragma unroll
        for (int n_frag = 0; n_frag < FRAGS_N; n_frag++) {
            float block_sum[4] = {};

            if (m_frag == 0)
                read_b(b[n_frag], stage, n_frag, chunk);
#pragma unroll
            for (int i = 0; i < 4; i++)
                mma(block_sum, a[i], b[n_frag][2 * i], b[n_frag][2 * i + 1]);
#pragma unroll
            for (int i = 0; i < 4; i++)
                sums[m_frag].products[n_frag][i] += block_sum[i];
        }
    }
}

// Even a short tile computes every M fragment: branches would keep them from overlapping.
__device__ inline void add_step(Accumulators &sums, const char *stage)
{
#pragma unroll 1
    for (int k_block = 0; k_block < K_BLOCKS; k_block++)
        add_k_block(sums, stage, (own_k_slice() * K_BLOCKS + k_block) * 4 + threadIdx.x % 4);
}
