// prenorm_gemm at the speed of reading a. split.cuh explains how blocks share the work. The planner
// defines:
//
//   FRAGS_N    out's columns, in fragments of 8
//   TILE_K     how much of k one step of the main loop covers
//   STAGES     the pipeline's stages, each of which holds one step
//   K_SLICES   the sets of warps that split a step along k
#include "reduce.cuh"

// Both kernels' first arguments.
#define SPLIT_PARAMETERS                                                                           \
    float *out, i64 out_row, i64 out_column, float *sqr_sum, i64 sqr_row, float *workspace, i64 m, \
        i64 n, i64 k, i64 tile_rows, i64 steps, i64 block_steps
#define SPLIT                                            \
    Split({{out, out_row, out_column, sqr_sum, sqr_row}, \
           workspace,                                    \
           unsigned(m),                                  \
           unsigned(n),                                  \
           unsigned(k),                                  \
           unsigned(tile_rows),                          \
           unsigned(steps),                              \
           unsigned(block_steps)})

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    prenorm_gemm(SPLIT_PARAMETERS, const char *a, i64 a_stride, const char *b, i64 b_stride)
{
    extern __shared__ __align__(128) char stages[];
    Split split = SPLIT;
    Inputs inputs = {a, a_stride, b, b_stride};
    unsigned start = blockIdx.x * split.block_steps;
    unsigned left = min(split.block_steps, split.tiles() * split.steps - start);
    unsigned tile = start / split.steps, first = start % split.steps;

    prefetch_steps(inputs, split, tile, first, left);
    if (workspace) // reduce_partials follows
        launch_dependents();
    await_earlier_kernel();
    for (; left; tile++, first = 0) {
        unsigned count = min(left, split.steps - first);
        Prefetcher prefetcher(inputs, split, tile, first, count, stages);
        Accumulators sums = {};

#pragma unroll 1
        for (unsigned step = 0; step < count; step++)
            add_step(sums, prefetcher.next());
        reduce_k_slices(split, tile, sums, reinterpret_cast<float *>(stages),
                        count == split.steps ? nullptr : split.partial_of(blockIdx.x, first == 0));
        left -= count;
    }
}

extern "C" __global__ void __launch_bounds__(REDUCE_THREADS)
    reduce_partials(SPLIT_PARAMETERS, i64 ways)
{
    reduce_blocks(SPLIT, blockIdx.x, blockIdx.y * REDUCE_THREADS + threadIdx.x, ways);
}
