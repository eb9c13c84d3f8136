// One step of a tile, from shared memory through the tensor cores into a warp's sums.
//
// The warps form crews. Each crew takes its own terms of a step, and its warps take turns at the
// slats, which are runs of 16 rows. So a warp reads and rounds a term of b once for several slats.
#pragma once

#include "feed.cuh"

constexpr int CREW_WARPS = WARPS / CREWS, SLATS = MOST_ROWS / 16 / CREW_WARPS;
constexpr int RUN = 32, RUNS = STEP / RUN / CREWS;

static_assert(RUNS * RUN * CREWS == STEP && SLATS * 16 * CREW_WARPS == MOST_ROWS);

// Of a slat, a lane has row lane / 4 and the one 8 below: two neighbouring columns of each span,
// and the squares of a quarter of the terms.
struct Slat {
    float products[SPANS][4], squares[2];
};

using Sums = Slat[SLATS];

__device__ inline int own_crew()
{
    return threadIdx.x / 32 % CREWS;
}

__device__ inline int first_row(int slat)
{
    return (slat * CREW_WARPS + threadIdx.x / 32 / CREWS) * 16;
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

__device__ inline void mma(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1)
{
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The order of a run's terms is free, so a lane takes eight neighbours: the `chunk` of a's row.
__device__ inline void read_b(unsigned (&b)[8], const char *stage, int span, unsigned chunk)
{
    unsigned row = span * SPAN_COLUMNS + threadIdx.x % 32 / 4;

#pragma unroll
    for (int half = 0; half < 2; half++) {
        float4 four = *reinterpret_cast<const float4 *>(stage + A_BYTES +
                                                        chunk_offset<4>(row, 2 * chunk + half));
        float terms[] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int i = 0; i < 4; i++)
            b[4 * half + i] = round_to_tf32(terms[i]);
    }
}

// Gives the operands of four mma, and adds their squares.
__device__ inline void read_a(unsigned (&a)[4][4], float (&squares)[2], const char *stage, int slat,
                              unsigned chunk)
{
#pragma unroll
    for (int half = 0; half < 2; half++) {
        unsigned row = first_row(slat) + 8 * half + threadIdx.x % 32 / 4;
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

// A run is summed apart, as the tensor cores truncate each addition and a long sum would drift.
__device__ inline void add_run(Sums &sums, const char *stage, unsigned chunk)
{
    unsigned a[4][4], b[SPANS][8];

#pragma unroll
    for (int slat = 0; slat < SLATS; slat++) {
        read_a(a, sums[slat].squares, stage, slat, chunk);
#pragma unroll
        for (int span = 0; span < SPANS; span++) {
            float run[4] = {};

            if (slat == 0)
                read_b(b[span], stage, span, chunk);
#pragma unroll
            for (int i = 0; i < 4; i++)
                mma(run, a[i], b[span][2 * i], b[span][2 * i + 1]);
#pragma unroll
            for (int i = 0; i < 4; i++)
                sums[slat].products[span][i] += run[i];
        }
    }
}

// All slats of a short tile too: skipping some would keep the others from overlapping.
__device__ inline void add_step(Sums &sums, const char *stage)
{
#pragma unroll 1
    for (int run = 0; run < RUNS; run++)
        add_run(sums, stage, (own_crew() * RUNS + run) * 4 + threadIdx.x % 4);
}
