// Prefetches steps of a and b into shared memory, with cp.async.
#pragma once

#include "split.cuh"

constexpr int A_BYTES = MAX_TILE_M * TILE_K * 2, BYTES_PER_STAGE = STAGE_BYTES(FRAGS_N, TILE_K);

// A lane reads 8 elements along k at a time: one 16-byte chunk of a, or two of b. In odd rows the
// chunks are swizzled, so that eight lanes over two rows cover all banks.
template <int BYTES> __device__ inline unsigned chunk_offset(unsigned row, unsigned chunk)
{
    return row * TILE_K * BYTES + (chunk ^ row % 2 * (BYTES == 2 ? 4 : 1)) * 16;
}

// Copies one operand, whose elements have BYTES bytes. Elements past k become zeros. Rows past the
// last may hold anything, since nothing that is stored depends on them.
template <int BYTES, int ROWS> class Copier
{
  public:
    __device__ Copier(const char *origin, i64 stride, int rows, int k_count)
        : from(origin + row() * stride * BYTES + chunk() * 16),
          pass_stride(ROWS_PER_PASS * stride * BYTES), rows_left(rows - row()),
          k_left(k_count - chunk() * 16 / BYTES)
    {
    }

    __device__ void copy_step(unsigned stage)
    {
        unsigned to = stage + chunk_offset<BYTES>(row(), chunk());

#pragma unroll
        for (int i = 0; i * ROWS_PER_PASS < ROWS; i++) {
            if (i * ROWS_PER_PASS < rows_left)
                copy(to + i * ROWS_PER_PASS * TILE_K * BYTES, from + i * pass_stride,
                     k_left > 0 ? 16 : 0);
        }
        from += TILE_K * BYTES;
        k_left -= TILE_K;
    }

  private:
    static constexpr int CHUNKS = TILE_K * BYTES / 16, ROWS_PER_PASS = THREADS / CHUNKS;
    static_assert(ROWS_PER_PASS % 2 == 0);

    const char *from;
    const i64 pass_stride;
    const int rows_left;
    int k_left;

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

// Prefetches the first steps of a into L2. Unlike a load, this may precede await_earlier_kernel().
__device__ inline void prefetch_steps(const Inputs &in, const Split &split, unsigned tile,
                                      unsigned first_step, unsigned steps)
{
#if __CUDA_ARCH__ >= 900
    constexpr unsigned STEPS_AHEAD = 4;
    int k_count = min(int(min(steps, STEPS_AHEAD) * TILE_K), int(split.k - first_step * TILE_K));

    if (threadIdx.x < split.rows_of(tile) && k_count > 0)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(
                         in.a + 2 * ((tile * split.tile_rows + threadIdx.x) * in.a_stride +
                                     first_step * TILE_K)),
                     "r"(2 * k_count));
#endif
}

// The pipeline for a range of one tile's steps. It keeps STAGES - 1 of them in flight.
class Prefetcher
{
  public:
    // No thread may still be reading the stages.
    __device__ Prefetcher(const Inputs &in, const Split &split, unsigned tile, unsigned first_step,
                          int steps, const char *stages)
        : a(in.a + 2 * (tile * split.tile_rows * in.a_stride + first_step * TILE_K), in.a_stride,
            split.rows_of(tile), split.k - first_step * TILE_K),
          b(in.b + 4LL * first_step * TILE_K, in.b_stride, split.n, split.k - first_step * TILE_K),
          stages(stages), steps_left(steps)
    {
#pragma unroll 1
        for (int i = 0; i < STAGES - 1; i++)
            fill();
    }

    // Returns the next step's stage, which is valid until the next call. The whole block calls it.
    __device__ const char *next()
    {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
        __syncthreads();
        fill();
        return stages + stage * BYTES_PER_STAGE;
    }

  private:
    Copier<2, MAX_TILE_M> a;
    Copier<4, FRAGS_N * MMA_N> b;
    const char *const stages;
    int steps_left, stage = 0;

    __device__ void fill()
    {
        unsigned to = __cvta_generic_to_shared(stages) + stage * BYTES_PER_STAGE;

        if (steps_left-- > 0) {
            a.copy_step(to);
            b.copy_step(to + A_BYTES);
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
        stage = stage == STAGES - 1 ? 0 : stage + 1;
    }
};
