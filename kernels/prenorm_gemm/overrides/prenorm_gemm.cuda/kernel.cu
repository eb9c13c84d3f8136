// prenorm_gemm at the speed of reading a. The planner defines:
//
//   SPANS      out's columns, in eights
//   STAGES     the steps that shared memory holds
//   RESIDENT   the blocks that a multiprocessor should hold
#include "multiply.cuh"
#include "parts.cuh"

// Both kernels' first arguments.
#define SPLIT_PARAMETERS                                                                           \
    float *out, i64 out_row, i64 out_column, float *sqr_sum, i64 sqr_row, float *workspace, i64 m, \
        i64 n, i64 k, i64 tile_rows, i64 share
#define SPLIT                                                                              \
    Split                                                                                  \
    {                                                                                      \
        {out, out_row, out_column, sqr_sum, sqr_row}, workspace, unsigned(m), unsigned(n), \
            unsigned(k), unsigned(tile_rows), unsigned(share)                              \
    }

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    prenorm_gemm(SPLIT_PARAMETERS, const char *a, i64 a_stride, const char *b, i64 b_stride)
{
    extern __shared__ __align__(128) char stages[];
    Split split = SPLIT;
    unsigned start = blockIdx.x * split.share, steps = split.steps();
    unsigned left = min(split.share, split.tiles() * steps - start);
    unsigned tile = start / steps, first = start % steps;

    await_earlier_kernel();
    for (; left; tile++, first = 0) {
        unsigned count = min(left, steps - first);
        int rows = split.rows_of(tile);
        Feed feed({a, a_stride, b, b_stride}, split, tile, first, count, stages);
        Sums sums = {};

#pragma unroll 1
        for (unsigned step = 0; step < count; step++) {
            const char *stage = feed.next();
            if (threadIdx.x / 32 * 16 < rows)
                add_step(sums, stage);
        }

        float *part = split.part_of(blockIdx.x, first == 0);
        store(sums,
              count == steps ? split.outputs_of(tile)
                             : Destination{part, n + 1, 1, part + n, n + 1},
              rows, split.n);
        left -= count;
        __syncthreads();
    }
}

extern "C" __global__ void __launch_bounds__(ADDER_THREADS) add_parts(SPLIT_PARAMETERS, i64 ways)
{
    add_up(SPLIT, blockIdx.x, blockIdx.y * ADDER_THREADS + threadIdx.x, ways);
}
