// Copies steps of a and b into shared memory, with cp.async.
#pragma once

#include "split.cuh"

constexpr int A_BYTES = MOST_ROWS * STEP * 2, BOTH_BYTES = STAGE_BYTES(SPANS, STEP);

// A lane reads 8 terms at a time: one 16-byte chunk of a, or two of b. In odd rows the chunks are
// permuted, so that eight lanes over two rows cover all banks.
template <int BYTES> __device__ inline unsigned chunk_offset(unsigned row, unsigned chunk)
{
    return row * STEP * BYTES + (chunk ^ row % 2 * (BYTES == 2 ? 4 : 1)) * 16;
}

// Of one operand, with elements of that many bytes. Terms past k become zeros. Rows past the last
// may hold anything, since nothing that is stored depends on them.
template <int BYTES, int ROWS> class Copier
{
  public:
    __device__ Copier(const char *corner, i64 stride, int rows, int terms)
        : from(corner + row() * stride * BYTES + chunk() * 16), sweep(SWEEP * stride * BYTES),
          rows_left(rows - row()), terms_left(terms - chunk() * 16 / BYTES)
    {
    }

    __device__ void copy_step(unsigned stage)
    {
        unsigned to = stage + chunk_offset<BYTES>(row(), chunk());

#pragma unroll
        for (int i = 0; i * SWEEP < ROWS; i++) {
            if (i * SWEEP < rows_left)
                copy(to + i * SWEEP * STEP * BYTES, from + i * sweep, terms_left > 0 ? 16 : 0);
        }
        from += STEP * BYTES;
        terms_left -= STEP;
    }

  private:
    static constexpr int CHUNKS = STEP * BYTES / 16, SWEEP = THREADS / CHUNKS;
    static_assert(SWEEP % 2 == 0);

    const char *from;
    const i64 sweep;
    const int rows_left;
    int terms_left;

    __device__ static int row()
    {
        return threadIdx.x / CHUNKS;
    }

    __device__ static int chunk()
    {
        return threadIdx.x % CHUNKS;
    }

    // a is read once, so it leaves L2 first. b stays for the other tiles.
    __device__ static void copy(unsigned to, const char *from, int bytes)
    {
        if (BYTES == 2)
            asm volatile(
                "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;\n"
                "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, policy; }" ::"r"(to),
                "l"(from), "r"(bytes)
                : "memory");
        else
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                         "r"(bytes)
                         : "memory");
    }
};

struct Inputs {
    const char *a;
    i64 a_stride;
    const char *b;
    i64 b_stride;
};

// Asks L2 for the first steps of a. Unlike a load, it may come before the earlier kernel has ended.
__device__ inline void prefetch_steps(const Inputs &in, const Split &split, unsigned tile,
                                      unsigned first_step, unsigned steps)
{
#if __CUDA_ARCH__ >= 900
    constexpr unsigned STEPS_AHEAD = 4;
    int terms = min(int(min(steps, STEPS_AHEAD) * STEP), int(split.k - first_step * STEP));

    if (threadIdx.x < split.rows_of(tile) && terms > 0)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(
                         in.a + 2 * ((tile * split.tile_rows + threadIdx.x) * in.a_stride +
                                     first_step * STEP)),
                     "r"(2 * terms));
#endif
}

// Keeps STAGES - 1 of some steps of one tile on their way.
class Feed
{
  public:
    // Nobody may still be reading the stages.
    __device__ Feed(const Inputs &in, const Split &split, unsigned tile, unsigned first_step,
                    int steps, const char *stages)
        : a(in.a + 2 * (tile * split.tile_rows * in.a_stride + first_step * STEP), in.a_stride,
            split.rows_of(tile), split.k - first_step * STEP),
          b(in.b + 4LL * first_step * STEP, in.b_stride, split.n, split.k - first_step * STEP),
          stages(stages), steps_left(steps)
    {
#pragma unroll 1
        for (int i = 0; i < STAGES - 1; i++)
            fill();
    }

    // For the whole block. The step is good until the next call.
    __device__ const char *next()
    {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
        __syncthreads();
        fill();
        return stages + stage * BOTH_BYTES;
    }

  private:
    Copier<2, MOST_ROWS> a;
    Copier<4, SPANS * SPAN_COLUMNS> b;
    const char *const stages;
    int steps_left, stage = 0;

    __device__ void fill()
    {
        unsigned to = __cvta_generic_to_shared(stages) + stage * BOTH_BYTES;

        if (steps_left-- > 0) {
            a.copy_step(to);
            b.copy_step(to + A_BYTES);
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
        stage = stage == STAGES - 1 ? 0 : stage + 1;
    }
};
