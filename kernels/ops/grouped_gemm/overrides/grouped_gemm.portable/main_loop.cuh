// The main loop: from shared memory through the tensor cores into a warp's accumulators.
#pragma once

#include "prefetch.cuh"
#include "scale.cuh"

constexpr int K_BLOCKS = TILE_K / 16;

static_assert(Prefetcher::PARTS == K_BLOCKS - 1);

// Loads a 16 x 16 fragment as four 8 x 8 matrices. For a, the second matrix is 8 rows after the
// first. For b, it is 8 further along k.
template <bool K_MAJOR> class FragmentReader
{
  public:
    __device__ FragmentReader(Thread thread, bool is_a, int first_row)
    {
        int second = thread.lane() / 8 % 2, third = thread.lane() / 16, line = thread.lane() % 8;
        int row_half = is_a ? second : third, k_half = is_a ? third : second;

        offset = K_MAJOR ? chunk_offset(first_row + row_half * 8 + line, k_half)
                         : chunk_offset(first_row / TILE_K * TILE_K + k_half * 8 + line,
                                        first_row % TILE_K / CHUNK + row_half);
    }

    // `row` is relative to `first_row`. The two share no bit, so each is swizzled separately.
    __device__ void load(unsigned (&to)[4], unsigned stage, int row, int k_block) const
    {
        int lines = K_MAJOR ? row : row / TILE_K * TILE_K + k_block * 16;
        int chunks = K_MAJOR ? 2 * k_block : row % TILE_K / CHUNK;
        unsigned from = stage + (offset ^ chunks * 16) + lines * LINE_BYTES;

        if (K_MAJOR)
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

__device__ inline void mma(float (&acc)[4], const unsigned (&a)[4], unsigned b0, unsigned b1)
{
    asm volatile("mma.sync.aligned.m16n8k16.row.col" MMA_TYPES
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Fragments are loaded one k block ahead of their use: a's into a second set of registers, and each
// of b's as soon as its registers are free. So a stage has been read in full by the barrier in its
// last k block, and the next step may copy into it. Each turn of the outer loop covers a range of k
// that shares its scales.
template <int USED_FRAGS>
__device__ inline void main_loop(Prefetcher &prefetcher, unsigned shared, const Scaling &scaling,
                                 const Tile &tile, int k_count, Accumulators &totals)
{
    Thread thread;
    FragmentReader<A_K_MAJOR> a_reader(thread, true, frag_row(thread, 0));
    FragmentReader<B_K_MAJOR> b_reader(thread, false, frag_column(thread, 0));
    unsigned a[2][USED_FRAGS][4], b[FRAGS_N][4], stage = shared;

    prefetcher.wait(thread, stage);
#pragma unroll
    for (int i = 0; i < USED_FRAGS; i++)
        a_reader.load(a[0][i], stage, i * 16 * WARPS_M, 0);
#pragma unroll
    for (int j = 0; j < FRAGS_N; j++)
        b_reader.load(b[j], stage + A_BYTES, j * 16, 0);
#pragma unroll 1
    do {
        int later = SCALING == BLOCK_SCALED ? max(k_count - SCALE_BLOCK, 0) : 0;
        ScaleFragment<USED_FRAGS> scale_fragment(scaling, tile, k_count);
        Accumulators unscaled = {}, &acc = FP8 ? unscaled : totals;

#pragma unroll 1
        for (; k_count > later; k_count -= TILE_K) {
#pragma unroll
            for (int k_block = 0; k_block < K_BLOCKS; k_block++) {
                int next = (k_block + 1) % K_BLOCKS;

                if (next == 0) {
                    prefetcher.wait(thread, shared + next_stage(stage - shared));
                    stage = shared + next_stage(stage - shared);
                }
#pragma unroll
                for (int i = 0; i < USED_FRAGS; i++)
                    a_reader.load(a[next % 2][i], stage, i * 16 * WARPS_M, next);
                if (next != 0)
                    prefetcher.copy_part(thread, k_block);
#pragma unroll
                for (int j = 0; j < FRAGS_N; j++) {
#pragma unroll
                    for (int i = 0; i < USED_FRAGS; i++) {
                        mma(acc.at[i][2 * j], a[k_block % 2][i], b[j][0], b[j][1]);
                        mma(acc.at[i][2 * j + 1], a[k_block % 2][i], b[j][2], b[j][3]);
                    }
                    b_reader.load(b[j], stage + A_BYTES, j * 16, next);
                }
            }
        }
        if constexpr (FP8)
            scale_fragment.add(acc, totals);
    } while (SCALING == BLOCK_SCALED && k_count > 0);
}

// Computes one tile, and leaves shared memory free for the next.
template <int USED_FRAGS = FRAGS_M>
__device__ inline void multiply(Prefetcher &prefetcher, unsigned shared, const Scaling &scaling,
                                const Tile &tile, Accumulators &acc)
{
    // Short tiles get loops of their own only where groups divide the rows and make them common.
    if constexpr (USED_FRAGS > 1 && ALIGNED && (GROUPING == GROUPED_M || GROUPING == MASKED)) {
        if (tile.rows <= (USED_FRAGS - 1) * 16 * WARPS_M)
            return multiply<USED_FRAGS - 1>(prefetcher, shared, scaling, tile, acc);
    }
    main_loop<USED_FRAGS>(prefetcher, shared, scaling, tile, tile.k_count, acc);
    Prefetcher::drain();
}
