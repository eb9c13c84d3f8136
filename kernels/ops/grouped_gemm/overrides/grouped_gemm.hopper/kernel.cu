// A persistent, warp-specialised grouped GEMM for Hopper. In each block, a producer warp fills a
// pipeline of shared memory stages, and two consumer warpgroups multiply and store. One thread
// accumulates each output in order of k, so results are bitwise repeatable.
//
// config.cuh lists the planner's definitions, and tiles.h explains tiles, subtiles and lines.
#include "producer.cuh"

#if SCALING == UNSCALED
#include "consumer_16.cuh"
#else
#include "consumer_8.cuh"
#endif

// Every thread starts with 168 registers. In FP8 the producer warpgroup keeps more, for scales.
constexpr int PRODUCER_REGISTERS = FP8 ? 56 : 40,
              CONSUMER_REGISTERS = (3 * 168 - PRODUCER_REGISTERS) / CONSUMERS;

// Orders no memory: the mbarriers' set-up has its own fence, and nothing else relies on this.
__device__ inline void cluster_sync()
{
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

__device__ inline void await_earlier_kernel()
{
    asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Zeroes the work counter, and lets grouped_gemm start early. grouped_gemm is the plan's last
// launch, so it must not run launch_dependents itself: the caller's next kernel may be allowed to
// start early too, and yet never wait for our results.
extern "C" __global__ void clear_counter(unsigned *counter)
{
    asm volatile("griddepcontrol.launch_dependents;");
    await_earlier_kernel();
    *counter = 0;
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) __cluster_dims__(CLUSTER, 1, 1)
    grouped_gemm(const __grid_constant__ ovd_encoded_map a,
                 const __grid_constant__ ovd_encoded_map b,
#if TMA_STORE
                 const __grid_constant__ ovd_encoded_map out,
#else
                 char *out, i64 out_group, i64 out_row, i64 out_column,
#endif
#if SCALING != UNSCALED
                 const float *sa, i64 sa_group, i64 sa_mn_stride, i64 sa_k_stride, const float *sb,
                 i64 sb_group, i64 sb_mn_stride, i64 sb_k_stride,
#endif
                 const int *bounds, i64 bounds_stride, i64 count, i64 m, i64 n, i64 k,
                 i64 row_limit, unsigned *counter)
{
    Shared *shared = find_shared();
    int warp = uniform(threadIdx.x / 32), warpgroup = warp / (WARPGROUP_THREADS / 32);
#if TMA_STORE
    Output output = {&out};
#else
    Output output = {nullptr, out, out_group, out_row, out_column, int(n)};
#endif

    set_up_barriers(*shared);
    if (threadIdx.x == 32) {
        prefetch_map(&a);
        prefetch_map(&b);
        if (TMA_STORE)
            prefetch_map(output.map);
    }
    cluster_sync();
    await_earlier_kernel();

    Groups groups = {bounds, bounds_stride, int(count), int(m), int(n), int(k)};
    int max_rows = GROUPING == MASKED ? tallest_tile(groups, row_limit) : int(row_limit);
    Pipeline pipeline(*shared, max_rows);

    if (warpgroup == CONSUMERS) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
        if (warp == CONSUMERS * WARPGROUP_THREADS / 32)
            produce({&a, &b}, groups, max_rows, pipeline, WorkCounter(*shared, counter));
#if SCALING != UNSCALED
        else if (warp == CONSUMERS * WARPGROUP_THREADS / 32 + 1)
            produce_scales({sa, sa_group, sa_mn_stride, sa_k_stride},
                           {sb, sb_group, sb_mn_stride, sb_k_stride}, n, pipeline);
#endif
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
        consume(*shared, pipeline, output, warpgroup);
    }
}
