// Gives a cluster the indices of its tiles. The first is the cluster's own index.
//
// With a counter in global memory, each cluster then takes the next tile when it becomes free. That
// evens out tiles of unequal cost, and keeps tiles that share an operand close in time, so that L2
// still has it. Small problems go round robin instead, which saves the launch that clears the
// counter.
#pragma once

#include "shared.cuh"

// The producer warp of each block uses it. A cluster's first block increments the counter, and
// sends the index to the other.
class WorkCounter
{
  public:
    __device__ WorkCounter(Shared &shared, unsigned *counter) : shared(shared), counter(counter)
    {
    }

    // Call this a little before the block needs its next tile, to hide the atomic's latency.
    __device__ void fetch_next()
    {
        unsigned clusters = gridDim.x / CLUSTER;

        if (!counter) {
            tile_index += clusters;
        } else if (rank_in_cluster() == 0) {
            if (threadIdx.x % 32 == 0) {
                tile_index = clusters + atomicAdd(counter, 1);
                if (CLUSTER > 1)
                    post();
            }
            tile_index = uniform(tile_index);
        }
        fetched++;
    }

    __device__ unsigned current()
    {
        if (counter && fetched && rank_in_cluster() != 0) {
            unsigned slot = (fetched - 1) % MAILBOXES;
            unsigned barrier = shared_address(&shared.posted[slot]);

            if (threadIdx.x % 32 == 0)
                expect_bytes(barrier, sizeof tile_index);
            await_phase(barrier, (fetched - 1) / MAILBOXES % 2);
            tile_index = uniform(shared.mailboxes[slot]);
        }
        return tile_index;
    }

  private:
    static_assert(CLUSTER <= 2);

    Shared &shared;
    unsigned *const counter;
    unsigned tile_index = blockIdx.x / CLUSTER, fetched = 0;

    __device__ void post() const
    {
        unsigned slot = fetched % MAILBOXES;

        asm volatile(
            "st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
                in_block(1, shared_address(&shared.mailboxes[slot]))),
            "r"(tile_index), "r"(in_block(1, shared_address(&shared.posted[slot])))
            : "memory");
    }
};
