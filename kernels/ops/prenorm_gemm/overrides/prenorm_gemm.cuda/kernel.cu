// prenorm_gemm at the speed of reading a. The planner defines:
//
//   SPANS      out's columns, in eights
//   STEP       the terms that a block takes at a time
//   STAGES     the steps that shared memory holds
//   CREWS      the sets of warps that share out a step's terms
#include "parts.cuh"

// Both kernels' first arguments.
#define SPLIT_PARAMETERS                                                                           \
    float *out, i64 out_row, i64 out_column, float *sqr_sum, i64 sqr_row, float *workspace, i64 m, \
        i64 n, i64 k, i64 tile_rows, i64 steps, i64 share
#define SPLIT                                            \
    Split({{out, out_row, out_column, sqr_sum, sqr_row}, \
           workspace,                                    \
           unsigned(m),                                  \
           unsigned(n),                                  \
           unsigned(k),                                  \
           unsigned(tile_rows),                          \
           unsigned(steps),                              \
           unsigned(share)})

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    prenorm_gemm(SPLIT_PARAMETERS, const char *a, i64 a_stride, const char *b, i64 b_stride)
{
    extern __shared__ __align__(128) char stages[];
    Split split = SPLIT;
    Inputs inputs = {a, a_stride, b, b_stride};
    unsigned start = blockIdx.x * split.share;
    unsigned left = min(split.share, split.tiles() * split.steps - start);
    unsigned tile = start / split.steps, first = start % split.steps;

    prefetch_steps(inputs, split, tile, first, left);
    if (workspace) // add_parts follows
        launch_dependents();
    await_earlier_kernel();
    for (; left; tile++, first = 0) {
        unsigned count = min(left, split.steps - first);
        Feed feed(inputs, split, tile, first, count, stages);
        Sums sums = {};

#pragma unroll 1
        for (unsigned step = 0; step < count; step++)
            add_step(sums, feed.next());
        add_crews(split, tile, sums, reinterpret_cast<float *>(stages),
                  count == split.steps ? nullptr : split.part_of(blockIdx.x, first == 0));
        left -= count;
    }
}

extern "C" __global__ void __launch_bounds__(ADDER_THREADS) add_parts(SPLIT_PARAMETERS, i64 ways)
{
    add_blocks(SPLIT, blockIdx.x, blockIdx.y * ADDER_THREADS + threadIdx.x, ways);
}
