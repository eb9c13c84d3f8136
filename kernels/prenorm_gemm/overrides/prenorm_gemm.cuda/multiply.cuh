// A warp's 16 rows, from shared memory through the tensor cores to a destination.
#pragma once

#include "feed.cuh"

// A lane has row lane / 4 and the one 8 below: of each span two neighbouring columns, and the
// squares of a quarter of the terms.
struct Sums {
    float products[SPANS][4], squares[2];
};

__device__ inline int own_row()
{
    return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
}

// mma itself would truncate, which biases every sum.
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

__device__ inline void mma(float (&sums)[4], const unsigned (&a)[4], float b0, float b1)
{
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(round_to_tf32(b0)),
          "r"(round_to_tf32(b1)));
}

// The order of the terms is free, so a lane takes its 8 of each 32 from one run.
__device__ inline void add_run(Sums &sums, const char *stage, int run)
{
    unsigned chunk = run * 4 + threadIdx.x % 4, a[4][4];

#pragma unroll
    for (int half = 0; half < 2; half++) {
        uint4 pairs =
            *reinterpret_cast<const uint4 *>(stage + chunk_offset<2>(own_row() + 8 * half, chunk));
        unsigned words[] = {pairs.x, pairs.y, pairs.z, pairs.w};
#pragma unroll
        for (int i = 0; i < 8; i++) {
            unsigned widened = i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16;

            a[i / 2][i % 2 * 2 + half] = widened;
            sums.squares[half] += __uint_as_float(widened) * __uint_as_float(widened);
        }
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
#pragma unroll
        for (int span = 0; span < SPANS; span++) {
            unsigned row = span * SPAN_COLUMNS + threadIdx.x % 32 / 4;
            float4 b = *reinterpret_cast<const float4 *>(stage + A_BYTES +
                                                         chunk_offset<4>(row, 2 * chunk + half));

            mma(sums.products[span], a[2 * half], b.x, b.y);
            mma(sums.products[span], a[2 * half + 1], b.z, b.w);
        }
    }
}

// A step is summed apart, as the tensor cores truncate each addition and a long sum would drift.
__device__ inline void add_step(Sums &totals, const char *stage)
{
    Sums sums = {};

#pragma unroll
    for (int run = 0; run < STEP / 32; run++)
        add_run(sums, stage, run);
#pragma unroll
    for (int i = 0; i < 4 * SPANS; i++)
        totals.products[i / 4][i % 4] += sums.products[i / 4][i % 4];
    totals.squares[0] += sums.squares[0];
    totals.squares[1] += sums.squares[1];
}

__device__ inline void store(const Sums &sums, const Destination &to, int rows, int n)
{
#pragma unroll
    for (int half = 0; half < 2; half++) {
        int row = own_row() + 8 * half;
        float squares = sums.squares[half];

        squares += __shfl_xor_sync(~0u, squares, 1);
        squares += __shfl_xor_sync(~0u, squares, 2);
        if (row < rows && threadIdx.x % 4 == 0)
            to.sqr_sum[row * to.sqr_row] = squares;
#pragma unroll
        for (int i = 0; i < 2 * SPANS; i++) {
            int column = i / 2 * SPAN_COLUMNS + threadIdx.x % 4 * 2 + i % 2;

            if (row < rows && column < n)
                to.out[row * to.row + column * to.column] = sums.products[i / 2][2 * half + i % 2];
        }
    }
}
