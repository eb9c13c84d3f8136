// Grouped GEMM with mma.sync. Each block takes tiles in turn, and starts to copy the next one's
// operands before it stores the last. One warp sums each output in order of k, so the bits never
// vary.
#include "multiply.cuh"
#include "schedule.cuh"
#include "store.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    grouped_gemm(const Element *a, i64 a_group, i64 a_wide, i64 a_deep, const Element *b,
                 i64 b_group, i64 b_wide, i64 b_deep, void *out, i64 out_group, i64 out_row,
                 i64 out_column, const int *bounds, i64 bounds_stride, i64 count, i64 m, i64 n,
                 i64 k, i64 a_span, i64 b_span, const float *scale_a, i64 scale_a_group,
                 i64 scale_a_wide, i64 scale_a_deep, const float *scale_b, i64 scale_b_group,
                 i64 scale_b_wide, i64 scale_b_deep)
{
    extern __shared__ __align__(LINE_BYTES) char stages[];
    unsigned shared = __cvta_generic_to_shared(stages);
    Groups groups = {bounds, bounds_stride, int(count), int(m), int(n), int(k)};
    Feed feed({a, a_group, a_wide, a_deep, a_span}, {b, b_group, b_wide, b_deep, b_span}, shared);
    Output output = {out, out_group, out_row, out_column};
    Scaling scaling = {{scale_a, scale_a_group, scale_a_wide, scale_a_deep},
                       {scale_b, scale_b_group, scale_b_wide, scale_b_deep}};
    Scheduler scheduler;
    Tile tile, next;
    bool more = scheduler.next(groups, next);

    if (more)
        feed.start(next);
    while (more) {
        Sums sums = {};

        tile = next;
        multiply(feed, shared, scaling, tile, sums);
        more = scheduler.next(groups, next);
        if (more)
            feed.start(next);
        store(output, tile, sums);
    }
}
