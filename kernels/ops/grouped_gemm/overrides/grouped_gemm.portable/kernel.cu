// Grouped GEMM with mma.sync. Each block loops over tiles, and starts to prefetch the next tile's
// operands before it stores the current one. One warp accumulates each output in order of k, so
// results are bitwise repeatable. config.cuh lists the planner's definitions.
#include "epilogue.cuh"
#include "main_loop.cuh"
#include "schedule.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    grouped_gemm(const Element *a, i64 a_group, i64 a_mn_stride, i64 a_k_stride, const Element *b,
                 i64 b_group, i64 b_mn_stride, i64 b_k_stride, void *out, i64 out_group,
                 i64 out_row, i64 out_column, const int *bounds, i64 bounds_stride, i64 count,
                 i64 m, i64 n, i64 k, i64 a_span, i64 b_span, const float *scale_a,
                 i64 scale_a_group, i64 scale_a_mn_stride, i64 scale_a_k_stride,
                 const float *scale_b, i64 scale_b_group, i64 scale_b_mn_stride,
                 i64 scale_b_k_stride)
{
    extern __shared__ __align__(LINE_BYTES) char stages[];
    unsigned shared = __cvta_generic_to_shared(stages);
    Groups groups = {bounds, bounds_stride, int(count), int(m), int(n), int(k)};
    Prefetcher prefetcher({a, a_group, a_mn_stride, a_k_stride, a_span},
                          {b, b_group, b_mn_stride, b_k_stride, b_span}, shared);
    Output output = {out, out_group, out_row, out_column};
    Scaling scaling = {{scale_a, scale_a_group, scale_a_mn_stride, scale_a_k_stride},
                       {scale_b, scale_b_group, scale_b_mn_stride, scale_b_k_stride}};
    Scheduler scheduler;
    Tile tile, next;
    bool more = scheduler.next(groups, next);

    if (more)
        prefetcher.start(next);
    while (more) {
        Accumulators acc = {};

        tile = next;
        multiply(prefetcher, shared, scaling, tile, acc);
        more = scheduler.next(groups, next);
        if (more)
            prefetcher.start(next);
        store(output, tile, acc);
    }
}
