// The stages of shared memory that the producer fills and the teams empty, each with one step of a
// tile: b's two panels, then a's. A tile's first stage also says what the tile is.
#pragma once

#include "config.cuh"

struct Shared {
    char stages[RING_PANELS][PANEL_BYTES];
    char outgoing[TEAMS][2][PANEL_BYTES];
    u64 full[MOST_STAGES], empty[MOST_STAGES];
    Tile tiles[MOST_STAGES];
};

static_assert(sizeof(Shared) <= SHARED_BYTES);

__device__ inline void await_phase(unsigned barrier, unsigned parity)
{
    asm volatile("{ .reg .pred done;\n"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again; }" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

// One warp's place in the ring.
class Ring
{
  public:
    // A stage is empty once every team's warps have left it in every block, as loads go to all.
    __device__ static void set_up(Shared &shared)
    {
        constexpr int READERS = CLUSTER * TEAMS * TEAM_THREADS / 32;

        if (threadIdx.x < MOST_STAGES) {
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;\n"
                         "mbarrier.init.shared::cta.b64 [%1], %2;\n"
                         "fence.mbarrier_init.release.cluster;" ::"r"(
                             shared_address(&shared.full[threadIdx.x])),
                         "r"(shared_address(&shared.empty[threadIdx.x])), "n"(READERS)
                         : "memory");
        }
    }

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

    __device__ unsigned a_panel(int index) const
    {
        return b_panel(TEAMS + index);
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

    // The stage is full when that many bytes have come.
    __device__ void expect(unsigned bytes) const
    {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full()),
                     "r"(bytes)
                     : "memory");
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

    // Gives up the stage before this one. One lane tells each block.
    __device__ void release_previous() const
    {
        unsigned barrier = shared_address(&shared.empty[(stage ? stage : stages) - 1]);

        asm volatile("{ .reg .pred tells; .reg .b32 remote;\n"
                     "setp.lt.u32 tells, %1, %2;\n"
                     "@tells mapa.shared::cluster.u32 remote, %0, %1;\n"
                     "@tells mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
                     "r"(threadIdx.x % 32), "n"(CLUSTER)
                     : "memory");
    }

  private:
    Shared &shared;
    const int panels, stages;
    int stage = 0;
    unsigned lap = 0;
};
