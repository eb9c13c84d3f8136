// What a block keeps in shared memory, and the barriers that guard it.
#pragma once

#include "cluster_scope.cuh"
#include "config.cuh"

// Slots for tile indices sent to the cluster's other block. The pipeline keeps one block from
// leading the other by more than a tile for each stage, so these are enough.
constexpr int MAILBOXES = 2 * MAX_STAGES;

struct Shared {
    char stages[PIPELINE_SUBTILES][SUBTILE_BYTES];
    char out_buffers[CONSUMERS][FP8 ? 1 : 2][SUBTILE_BYTES];
    float scales[FP8 ? PIPELINE_SUBTILES * SUBTILE_LINES : 4]; // one for each line
    u64 full[MAX_STAGES], empty[MAX_STAGES], posted[MAILBOXES];
    Tile tiles[MAX_STAGES];
    unsigned mailboxes[MAILBOXES];
};

static_assert(sizeof(Shared) <= SHARED_BYTES);

__device__ inline unsigned shared_address(const void *pointer)
{
    return __cvta_generic_to_shared(pointer);
}

// Left to itself, the compiler recomputes this address from a slow special register at each use.
// The FP8 loop has no queued wgmma to hide that, so there a shuffle keeps it in a register.
__device__ inline Shared *find_shared()
{
    extern __shared__ __align__(8 * LINE_BYTES) Shared shared[];

    if (!FP8)
        return shared;
    return static_cast<Shared *>(
        __cvta_shared_to_generic(unsigned(uniform(shared_address(shared)))));
}

// Maps a shared memory address to the same offset in another block of the cluster.
__device__ inline unsigned in_block(unsigned rank, unsigned address)
{
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
}

// For clusters of two. The rank comes from the address, as blockIdx is a slow special register.
__device__ inline unsigned in_other_block(unsigned address)
{
    unsigned rank;

    asm("getctarank.shared::cluster.u32 %0, %1;" : "=r"(rank) : "r"(address));
    return in_block(rank ^ 1, address);
}

__device__ inline void set_up_barrier(u64 &barrier, int arrivals)
{
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)),
                 "r"(arrivals)
                 : "memory");
}

// A stage is full when the producer has arrived, and in FP8 the scale warp's lanes too. Loads are
// multicast, so a stage is empty only when the consumer warps of every block have released it.
__device__ inline void set_up_barriers(Shared &shared)
{
    if (threadIdx.x < MAILBOXES) {
        if (threadIdx.x < MAX_STAGES) {
            set_up_barrier(shared.full[threadIdx.x], FP8 ? 1 + 32 : 1);
            set_up_barrier(shared.empty[threadIdx.x], CLUSTER * CONSUMERS * WARPGROUP_THREADS / 32);
        }
        set_up_barrier(shared.posted[threadIdx.x], 1);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
}

__device__ inline void warpgroup_sync(int warpgroup)
{
    asm volatile("bar.sync %0, %1;" ::"r"(1 + warpgroup), "n"(WARPGROUP_THREADS) : "memory");
}

// Arrives on the barrier, whose phase then completes once that many bytes have been written.
__device__ inline void expect_bytes(unsigned barrier, unsigned bytes)
{
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

// In a cluster, the other block signals every barrier: `full` by multicast, `empty` by arriving,
// and `posted` by st.async.
#if CLUSTER > 1
#define WAIT_SCOPE CLUSTER_WAIT
#define ACQUIRE CLUSTER_ACQUIRE
#else
#define WAIT_SCOPE ""
#define ACQUIRE ""
#endif

__device__ inline void await_phase(unsigned barrier, unsigned parity)
{
    asm volatile("{ .reg .pred done;\n"
                 "again: mbarrier.try_wait.parity" WAIT_SCOPE ".shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again; }" ACQUIRE ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

// Tests the barrier without waiting.
__device__ inline bool has_phase_ended(unsigned barrier, unsigned parity)
{
    unsigned ended;

    asm volatile("{ .reg .pred done;\n"
                 "mbarrier.test_wait.parity" WAIT_SCOPE ".shared::cta.b64 done, [%1], %2;\n"
                 "selp.u32 %0, 1, 0, done; }" ACQUIRE
                 : "=r"(ended)
                 : "r"(barrier), "r"(parity)
                 : "memory");
    return ended;
}
