// The stages of shared memory that the producer fills and the teams empty, each with one step of a
// tile: b's two panels, then a's. A tile's first stage also says what the tile is.
#pragma once

#include "shared.cuh"

// One warp's place in the ring.
class Ring
{
  public:
    // Thinner tiles make more stages.
    __device__ Ring(Shared &shared, int most_rows)
        : shared(shared), panels(TEAMS + divide_up(most_rows, PANEL_LINES)),
          stages(min(RING_PANELS / panels, MOST_STAGES))
    {
    }

    __device__ unsigned b_panel(int team) const
    {
        return shared_address(shared.stages[stage * panels + team]);
    }

    __device__ unsigned a_panels() const
    {
        return b_panel(TEAMS);
    }

    __device__ unsigned full() const
    {
        return shared_address(&shared.full[stage]);
    }

    __device__ Tile &tile() const
    {
        return shared.tiles[stage];
    }

    __device__ void await_empty() const
    {
        await_phase(shared_address(&shared.empty[stage]), lap ^ 1);
    }

    __device__ void await_full() const
    {
        await_phase(full(), lap);
    }

    __device__ void advance()
    {
        if (++stage == stages) {
            stage = 0;
            lap ^= 1;
        }
    }

    // After the stage that says there are no more tiles, which nobody releases. A block may not
    // leave while another can still arrive on its barriers.
    __device__ void drain()
    {
        for (int i = 1; i < stages; i++) {
            await_empty();
            advance();
        }
    }

    // Gives up the stage before this one. One lane tells each block.
    __device__ void release_previous() const
    {
        unsigned barrier = shared_address(&shared.empty[(stage ? stage : stages) - 1]);

        if (threadIdx.x % 32 < CLUSTER)
            asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(
                             in_block(threadIdx.x % 32, barrier))
                         : "memory");
    }

  private:
    Shared &shared;
    const int panels, stages;
    int stage = 0;
    unsigned lap = 0;
};
