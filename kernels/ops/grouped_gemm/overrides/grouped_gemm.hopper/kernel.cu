// Grouped GEMM on Hopper. A block stays on its multiprocessor, where one warp feeds a ring of
// stages and two teams of four warps multiply and store. One thread sums each output in order of k,
// so the bits never vary.
#include "feed.cuh"

#if SCALING == UNSCALED
#include "consume_16.cuh"
#else
#include "consume_8.cuh"
#endif

// All threads start with 168. FP8's producer needs more than the other's, for the scales.
constexpr int FEED_REGISTERS = FP8 ? 56 : 40, TEAM_REGISTERS = (3 * 168 - FEED_REGISTERS) / TEAMS;

// Not a fence: the barriers' set-up has its own, and nothing else is passed this way.
__device__ inline void meet_cluster()
{
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

__device__ inline void await_earlier_kernel()
{
    asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Lets grouped_gemm start early. That is the plan's last launch, so it must not do the same: the
// caller's next kernel may be allowed to start early too, and yet never wait for our results.
extern "C" __global__ void clear_counter(unsigned *counter)
{
    asm volatile("griddepcontrol.launch_dependents;");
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
#if SCALING != UNSCALED
                 const float *sa, i64 sa_group, i64 sa_wide, i64 sa_deep, const float *sb,
                 i64 sb_group, i64 sb_wide, i64 sb_deep,
#endif
                 const int *bounds, i64 bounds_stride, i64 count, i64 m, i64 n, i64 k,
                 i64 row_limit, unsigned *counter)
{
    Shared *shared = find_shared();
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
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(FEED_REGISTERS));
        if (warp == TEAMS * TEAM_THREADS / 32)
            feed({&a, &b}, groups, most_rows, ring, Tickets(*shared, counter));
#if SCALING != UNSCALED
        else if (warp == TEAMS * TEAM_THREADS / 32 + 1)
            feed_scales({sa, sa_group, sa_wide, sa_deep}, {sb, sb_group, sb_wide, sb_deep}, n,
                        ring);
#endif
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(TEAM_REGISTERS));
        consume(*shared, ring, output, team);
    }
}
