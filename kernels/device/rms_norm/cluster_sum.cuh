// RowSum for a row split across a cluster of SEGMENTS blocks, through distributed shared memory.
//
// Each warp sends its sum to every block with st.async, and the receiver's mbarrier counts the
// bytes. Senders need no fence, so no thread waits for its own global loads and stores. A block
// cannot exit before everything sent to it has arrived. Successive sums alternate between two
// mailboxes, which is enough because a warp is at most one sum ahead of the others.
#pragma once

#include "cluster_scope.cuh"

class RowSum
{
    static constexpr int WARPS = THREADS / 32;

    struct Mailbox {
        unsigned long long barrier;
        float sums[SEGMENTS * WARPS];
    };

    unsigned iteration = 0;

    __device__ static Mailbox &mailbox(unsigned iteration)
    {
        __shared__ Mailbox mailboxes[2];
        return mailboxes[iteration % 2];
    }

    __device__ static unsigned in_block(const void *pointer, unsigned rank)
    {
        unsigned address;
        asm("mapa.shared::cluster.u32 %0, %1, %2;"
            : "=r"(address)
            : "r"(shared_address(pointer)), "r"(rank));
        return address;
    }

  public:
    __device__ RowSum()
    {
        if (threadIdx.x < 2) {
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(
                shared_address(&mailbox(threadIdx.x).barrier)));
            asm volatile("fence.mbarrier_init.release.cluster;");
        }
        __syncthreads();
        asm volatile("barrier.cluster.arrive.relaxed.aligned;");
    }

    // Every thread of the cluster gets a bitwise identical result.
    __device__ float operator()(float value, const ThreadMap &thread_map)
    {
        Mailbox &box = mailbox(iteration);
        unsigned lane = threadIdx.x % 32, barrier = shared_address(&box.barrier), arrived;

        value = warp_sum(value);
        if (iteration == 0)
            asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
        if (threadIdx.x == 0)
            asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier),
                         "n"(int(sizeof box.sums))
                         : "memory");
        if (lane < SEGMENTS)
            asm volatile(
                "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::
                    "r"(in_block(&box.sums[thread_map.segment * WARPS + threadIdx.x / 32], lane)),
                "f"(value), "r"(in_block(&box.barrier, lane))
                : "memory");
        do {
            asm volatile("{ .reg .pred done;"
                         "  mbarrier.try_wait.parity" CLUSTER_WAIT
                         ".shared::cta.b64 done, [%1], %2;"
                         "  selp.u32 %0, 1, 0, done; }"
                         : "=r"(arrived)
                         : "r"(barrier), "r"(iteration / 2 % 2)
                         : "memory");
        } while (!arrived);
        asm volatile(CLUSTER_ACQUIRE ::: "memory");
        iteration++;
        value = 0;
#pragma unroll
        for (int i = 0; i < SEGMENTS * WARPS; i += 32)
            value += i + lane < SEGMENTS * WARPS ? box.sums[i + lane] : 0;
        return warp_sum(value);
    }
};
