// The pipeline of shared memory stages that the producer fills and the consumers release. A stage
// holds one step of a tile: b's two subtiles, then a's. A tile's first stage also holds its Tile.
#pragma once

#include "shared.cuh"

// One warp's position in the pipeline.
class Pipeline
{
  public:
    // Tiles with fewer rows leave room for more stages.
    __device__ Pipeline(Shared &shared, int max_rows)
        : shared(&shared), subtiles(CONSUMERS + divide_up(max_rows, SUBTILE_LINES)),
          stages(min(PIPELINE_SUBTILES / subtiles, MAX_STAGES))
    {
    }

    __device__ unsigned b_subtile(int warpgroup) const
    {
        return shared_address(subtile(warpgroup));
    }

    __device__ unsigned a_subtiles() const
    {
        return b_subtile(CONSUMERS);
    }

    // The index counts b's subtiles first, then a's.
    __device__ char *subtile(int index) const
    {
        return shared->stages[stage * subtiles + index];
    }

    // The stage's FP8 scales: one for each line of its subtiles.
    __device__ float *scales() const
    {
        return shared->scales + stage * subtiles * SUBTILE_LINES;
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
        await_phase(shared_address(&shared->empty[stage]), phase ^ 1);
    }

    __device__ void await_full() const
    {
        await_phase(full(), phase);
    }

    __device__ bool is_full() const
    {
        return has_phase_ended(full(), phase);
    }

    __device__ void advance()
    {
        if (++stage == stages) {
            stage = 0;
            phase ^= 1;
        }
    }

    // The producer calls this after the stage that marks the end of the tiles, which is never
    // released. A block must not exit while another can still arrive on its barriers.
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

    // Releases a stage to the producers. This block's producer overwrites the Tile and the scales,
    // which were read with plain loads, so the local arrival has release semantics. The other
    // block's producer overwrites only a's subtiles, and the caller has waited for their readers.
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
    int subtiles, stages;
    int stage = 0;
    unsigned phase = 0;
};
