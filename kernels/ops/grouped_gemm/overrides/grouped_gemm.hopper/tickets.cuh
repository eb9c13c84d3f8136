// Numbers the tiles that a cluster takes. The first is the cluster's own number.
//
// With a counter, clusters then draw the next tile as they come free. That evens out tiles of
// unequal cost, and keeps tiles that share an operand close in time, so that L2 still has it.
// Without one, which saves the launch that clears it, they take turns.
#pragma once

#include "shared.cuh"

// For one whole warp in each block. A cluster's first block draws, and posts the number to the
// other.
class Tickets
{
  public:
    __device__ Tickets(Shared &shared, unsigned *counter) : shared(shared), counter(counter)
    {
    }

    // A little before the block needs its next tile.
    __device__ void draw()
    {
        unsigned clusters = gridDim.x / CLUSTER;

        if (!counter) {
            number += clusters;
        } else if (rank_in_cluster() == 0) {
            if (threadIdx.x % 32 == 0) {
                number = clusters + atomicAdd(counter, 1);
                if (CLUSTER > 1)
                    post();
            }
            number = uniform(number);
        }
        drawn++;
    }

    __device__ unsigned current()
    {
        if (counter && drawn && rank_in_cluster() != 0) {
            unsigned slot = (drawn - 1) % MAILBOXES;
            unsigned barrier = shared_address(&shared.posted[slot]);

            if (threadIdx.x % 32 == 0)
                expect_bytes(barrier, sizeof number);
            await_phase(barrier, (drawn - 1) / MAILBOXES % 2);
            number = uniform(shared.mailboxes[slot]);
        }
        return number;
    }

  private:
    static_assert(CLUSTER <= 2);

    Shared &shared;
    unsigned *const counter;
    unsigned number = blockIdx.x / CLUSTER, drawn = 0;

    __device__ void post() const
    {
        unsigned slot = drawn % MAILBOXES;

        asm volatile(
            "st.async.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(
                in_block(1, shared_address(&shared.mailboxes[slot]))),
            "r"(number), "r"(in_block(1, shared_address(&shared.posted[slot])))
            : "memory");
    }
};
