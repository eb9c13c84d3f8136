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
        : shared(&shared), panels(TEAMS + divide_up(most_rows, PANEL_LINES)),
          stages(min(RING_PANELS / panels, MOST_STAGES))
    {
    }

    __device__ unsigned b_panel(int team) const
    {
        return shared_address(panel(team));
    }

    __device__ unsigned a_panels() const
    {
        return b_panel(TEAMS);
    }

    // Counted through b's, then a's.
    __device__ char *panel(int index) const
    {
        return shared->stages[stage * panels + index];
    }

    // One for each line of those panels.
    __device__ float *scales() const
    {
        return shared->scales + stage * panels * PANEL_LINES;
    }

    __device__ unsigned full() const
    {
        return shared_address(&shared->full[stage]);
    }

    __device__ Tile &tile() const
    {
        return shared->tiles[stage];
    }

    __device__ void await_empty() const
    {
        await_phase(shared_address(&shared->empty[stage]), lap ^ 1);
    }

    __device__ void await_full() const
    {
        await_phase(full(), lap);
    }

    __device__ bool is_full() const
    {
        return has_phase_ended(full(), lap);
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

    __device__ int current() const
    {
        return stage;
    }

    __device__ int previous() const
    {
        return (stage ? stage : stages) - 1;
    }

    // Gives up a stage. This block's producer overwrites the tile and the scales, which plain loads
    // have read, so the arrival here is a release. The other block's overwrites only a's panels,
    // and the caller has waited for whatever read those.
    __device__ void release(int which, bool wanted = true) const
    {
        unsigned barrier = shared_address(&shared->empty[which]);
        unsigned arrives = wanted && threadIdx.x % 32 == 0;

        static_assert(CLUSTER <= 2);
        asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0;\n"
                     "@p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(barrier),
                     "r"(arrives)
                     : "memory");
        if constexpr (CLUSTER > 1)
            asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0;\n"
                         "@p mbarrier.arrive" CLUSTER_ARRIVE
                         ".shared::cluster.b64 _, [%0]; }" ::"r"(in_other_block(barrier)),
                         "r"(arrives)
                         : "memory");
    }

  private:
    Shared *shared;
    int panels, stages;
    int stage = 0;
    unsigned lap = 0;
};
