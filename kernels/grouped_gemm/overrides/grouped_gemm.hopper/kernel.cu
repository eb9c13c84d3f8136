// Grouped GEMM on Hopper. A block stays on its multiprocessor, where one warp feeds a ring of
// stages and two teams of four warps multiply and store. One thread sums each output in order of k,
// so the bits never vary.
#include "feed.cuh"
#include "store.cuh"

// The main loop. A stage is released a step late, so that the tensor cores always have one queued.
__device__ inline void consume(Ring ring, Writer writer, int team)
{
    Sums sums = {};

    for (;;) {
        ring.await_full();

        Tile tile = ring.tile();
        int rows = uniform(tile.rows), steps = uniform(tile.steps());
        if (!rows)
            break;
        tile.rows = rows;
#pragma unroll 1
        for (int step = 0; step < steps; step++) {
            ring.await_full();
            multiply(sums, ring.a_panels(), ring.b_panel(team), rows, step);
            await_earlier_steps();
            if (step)
                ring.release_previous();
            ring.advance();
            writer.proceed(tile, step, steps);
        }
        await_sums(sums);
        ring.release_previous();
        writer.take(tile, sums);
    }
    writer.finish();
}

// Not a fence: the barriers' set-up has its own, and nothing else is passed this way.
__device__ inline void meet_cluster()
{
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

__device__ inline void await_earlier_kernel()
{
    asm volatile("griddepcontrol.launch_dependents; griddepcontrol.wait;" ::: "memory");
}

extern "C" __global__ void clear_counter(unsigned *counter)
{
    await_earlier_kernel();
    *counter = 0;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER, 1, 1)
    grouped_gemm(const __grid_constant__ ovd_encoded_map a,
                 const __grid_constant__ ovd_encoded_map b,
#if OUT_MAPPED
                 const __grid_constant__ ovd_encoded_map out,
#else
                 char *out, i64 out_group, i64 out_row, i64 out_column,
#endif
                 const int *bounds, i64 bounds_stride, i64 count, i64 m, i64 n, i64 k,
                 i64 row_limit, unsigned *counter)
{
    extern __shared__ __align__(8 * LINE_BYTES) Shared shared[];
    int warp = uniform(threadIdx.x / 32), team = warp / (TEAM_THREADS / 32);
#if OUT_MAPPED
    Output output = {&out};
#else
    Output output = {nullptr, out, out_group, out_row, out_column, int(n)};
#endif

    set_up_barriers(*shared);
    if (threadIdx.x == 32) {
        prefetch_map(&a);
        prefetch_map(&b);
        if (OUT_MAPPED)
            prefetch_map(output.map);
    }
    meet_cluster();
    await_earlier_kernel();

    Groups groups = {bounds, bounds_stride, int(count), int(m), int(n), int(k)};
    int most_rows = DIVISION == BY_COUNT ? tallest_tile(groups, row_limit) : int(row_limit);
    Ring ring(*shared, most_rows);

    if (team == TEAMS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (warp == TEAMS * TEAM_THREADS / 32)
            feed({&a, &b}, groups, most_rows, ring, Tickets(*shared, counter));
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        consume(ring, Writer(output, shared->outgoing[team], team), team);
    }
}
