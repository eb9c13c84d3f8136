// A sum over a cluster of PARTS blocks, through distributed shared memory.
//
// Each warp sends its sum to every block, whose barrier counts the bytes that arrive. A sender
// needs no fence, so no thread waits for its global loads and stores. A block cannot end before all
// that is sent to it has come. Turns alternate between two mailboxes: a warp is at most one turn
// ahead.
#pragma once

#include "cluster_scope.cuh"

class RowSum
{
    static constexpr int WARPS = THREADS / 32;

    struct Mailbox {
        unsigned long long barrier;
        float sums[PARTS * WARPS];
    };

    unsigned turn = 0;

    __device__ static Mailbox &mailbox(unsigned turn)
    {
        __shared__ Mailbox mailboxes[2];
        return mailboxes[turn % 2];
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

    // Every thread of the cluster gets the same bits.
    __device__ float operator()(float value, const Seat &seat)
    {
        Mailbox &box = mailbox(turn);
        unsigned lane = threadIdx.x % 32, barrier = shared_address(&box.barrier), arrived;

        value = warp_sum(value);
        if (turn == 0)
            asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
        if (threadIdx.x == 0)
            asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier),
                         "n"(int(sizeof box.sums))
                         : "memory");
        if (lane < PARTS)
            asm volatile(
                "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];" ::
                    "r"(in_block(&box.sums[seat.part * WARPS + threadIdx.x / 32], lane)),
                "f"(value), "r"(in_block(&box.barrier, lane))
                : "memory");
        do {
            asm volatile("{ .reg .pred done;"
                         "  mbarrier.try_wait.parity" CLUSTER_WAIT
                         ".shared::cta.b64 done, [%1], %2;"
                         "  selp.u32 %0, 1, 0, done; }"
                         : "=r"(arrived)
                         : "r"(barrier), "r"(turn / 2 % 2)
                         : "memory");
        } while (!arrived);
        asm volatile(CLUSTER_ACQUIRE ::: "memory");
        turn++;
        value = 0;
#pragma unroll
        for (int i = 0; i < PARTS * WARPS; i += 32)
            value += i + lane < PARTS * WARPS ? box.sums[i + lane] : 0;
        return warp_sum(value);
    }
};
