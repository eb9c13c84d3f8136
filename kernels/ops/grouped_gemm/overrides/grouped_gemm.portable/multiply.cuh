// The main loop: from shared memory through the tensor cores into a warp's sums.
#pragma once

#include "feed.cuh"
#include "scale.cuh"

constexpr int SLICES = STEP / 16;

static_assert(Feed::PARTS == SLICES - 1);

// Loads 16 rows by 16 terms, as four 8 x 8 matrices. Of a, the second is 8 rows on from the first.
// Of b, it is 8 terms on.
template <bool DEEP> class FragmentReader
{
  public:
    __device__ FragmentReader(Thread thread, bool is_a, int first_row)
    {
        int second = thread.lane() / 8 % 2, third = thread.lane() / 16, line = thread.lane() % 8;
        int row_half = is_a ? second : third, term_half = is_a ? third : second;

        offset = DEEP ? chunk_offset(first_row + row_half * 8 + line, term_half)
                      : chunk_offset(first_row / STEP * STEP + term_half * 8 + line,
                                     first_row % STEP / CHUNK + row_half);
    }

    // `row` counts from the first row. They share no bit, so the permutation splits into two.
    __device__ void load(unsigned (&to)[4], unsigned stage, int row, int slice) const
    {
        int lines = DEEP ? row : row / STEP * STEP + slice * 16;
        int chunks = DEEP ? 2 * slice : row % STEP / CHUNK;
        unsigned from = stage + (offset ^ chunks * 16) + lines * LINE_BYTES;

        if (DEEP)
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                         : "r"(from));
        else
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                         : "r"(from));
    }

  private:
    unsigned offset;
};

#if DTYPE == 2 || SCALING != UNSCALED
#define MMA_TYPES ".f32.f16.f16.f32"
static_assert(DTYPE == OVD_F16 || FP8);
#else
#define MMA_TYPES ".f32.bf16.bf16.f32"
#endif

__device__ inline void mma(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1)
{
    asm volatile("mma.sync.aligned.m16n8k16.row.col" MMA_TYPES
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Fragments are loaded one slice ahead of their use: a's into a second set of registers, and each
// of b's as soon as it is spent. So a stage has been read in full by the barrier in its last slice,
// and the next step may copy into it. The outer loop takes a run of terms that share their scales.
template <int USED>
__device__ inline void multiply_slats(Feed &feed, unsigned shared, const Scaling &scaling,
                                      const Tile &tile, int terms, Sums &totals)
{
    Thread thread;
    FragmentReader<A_DEEP> a_reader(thread, true, slat_row(thread, 0));
    FragmentReader<B_DEEP> b_reader(thread, false, span_column(thread, 0));
    unsigned a[2][USED][4], b[SPANS][4], stage = shared;

    feed.wait(thread, stage);
#pragma unroll
    for (int i = 0; i < USED; i++)
        a_reader.load(a[0][i], stage, i * 16 * WARPS_M, 0);
#pragma unroll
    for (int j = 0; j < SPANS; j++)
        b_reader.load(b[j], stage + A_BYTES, j * 16, 0);
#pragma unroll 1
    do {
        int later = SCALING == BLOCK_SCALED ? max(terms - SCALE_BLOCK, 0) : 0;
        Factors<USED> factors(scaling, tile, terms);
        Sums unscaled = {}, &sums = FP8 ? unscaled : totals;

#pragma unroll 1
        for (; terms > later; terms -= STEP) {
#pragma unroll
            for (int slice = 0; slice < SLICES; slice++) {
                int next = (slice + 1) % SLICES;

                if (next == 0) {
                    feed.wait(thread, shared + next_stage(stage - shared));
                    stage = shared + next_stage(stage - shared);
                }
#pragma unroll
                for (int i = 0; i < USED; i++)
                    a_reader.load(a[next % 2][i], stage, i * 16 * WARPS_M, next);
                if (next != 0)
                    feed.copy_part(thread, slice);
#pragma unroll
                for (int j = 0; j < SPANS; j++) {
#pragma unroll
                    for (int i = 0; i < USED; i++) {
                        mma(sums.at[i][2 * j], a[slice % 2][i], b[j][0], b[j][1]);
                        mma(sums.at[i][2 * j + 1], a[slice % 2][i], b[j][2], b[j][3]);
                    }
                    b_reader.load(b[j], stage + A_BYTES, j * 16, next);
                }
            }
        }
        if constexpr (FP8)
            factors.add(sums, totals);
    } while (SCALING == BLOCK_SCALED && terms > 0);
}

// Leaves shared memory free for the next tile.
template <int USED = SLATS>
__device__ inline void multiply(Feed &feed, unsigned shared, const Scaling &scaling,
                                const Tile &tile, Sums &sums)
{
    // Only where groups divide the rows are short tiles common enough to earn loops of their own.
    if constexpr (USED > 1 && ALIGNED && (DIVISION == BY_ROWS || DIVISION == BY_COUNT)) {
        if (tile.rows <= (USED - 1) * 16 * WARPS_M)
            return multiply<USED - 1>(feed, shared, scaling, tile, sums);
    }
    multiply_slats<USED>(feed, shared, scaling, tile, tile.terms, sums);
    Feed::drain();
}
