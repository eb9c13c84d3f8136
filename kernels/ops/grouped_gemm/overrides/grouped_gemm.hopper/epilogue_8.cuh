// The epilogue for FP8. No registers are spare, so a tile is stored as soon as it is finished. To
// avoid waiting for TMA to read each epilogue tile, a warpgroup borrows its own subtiles of a in
// the tile's last stage as extra buffers.
#pragma once

#include "epilogue_tile.cuh"
#include "mma_8.cuh"

class Epilogue
{
  public:
    __device__ Epilogue(const Output &out, char *spare, int warpgroup)
        : out(out), spare(spare), warpgroup(warpgroup)
    {
    }

    // `pipeline` is at the tile's last stage. The epilogue keeps that stage until give_back().
    __device__ void take(const Tile &tile, const Accumulators &acc, const Pipeline &pipeline,
                         int subtiles)
    {
#pragma unroll
        for (int epi_tile = 0; epi_tile < EPI_TILES && epi_tile / ACROSS < subtiles; epi_tile++) {
            int which = subtiles == 1 ? epi_tile % 2 : epi_tile % 3;
            char *subtile =
                which ? pipeline.subtile(CONSUMERS + subtile_index(warpgroup, which - 1)) : spare;

            if (epi_tile == 0 || epi_tile > subtiles) {
                if (subtiles == 1)
                    await_stores<1>();
                else
                    await_stores<2>();
                warpgroup_sync(warpgroup);
            }
            write_to_shared(convert_epi_tile(acc, epi_tile), subtile);
            fetch(tile, epi_tile + PREFETCH_AHEAD);
            if (TMA_STORE)
                fence_async_proxy();
            warpgroup_sync(warpgroup);
            store_epi_tile(out, part_of(tile, epi_tile), 0, subtile);
        }
        borrowed = pipeline.current();
    }

    // Call this after the next tile's first step. Returns the step after which to call it again.
    __device__ int proceed(const Tile &next, const Pipeline &pipeline, int step, int last)
    {
        constexpr int STEPS_TO_FETCH = 8;
        int fetch_step = ACCUMULATE ? max(last - STEPS_TO_FETCH, 0) : last;

        if (step == 0)
            give_back(pipeline);
        if (ACCUMULATE && step == fetch_step) {
#pragma unroll 1
            for (int epi_tile = 0; epi_tile < PREFETCH_AHEAD; epi_tile++)
                fetch(next, epi_tile);
        }
        return step < fetch_step ? fetch_step : last;
    }

    __device__ void give_back(const Pipeline &pipeline) const
    {
        await_stores();
        __syncwarp();
        pipeline.release(borrowed, borrowed >= 0);
    }

  private:
    static constexpr int ACROSS = TILE_N / EPI_TILE_N;
    static constexpr int PREFETCH_AHEAD = 2;
    static_assert(WARPGROUP_SUBTILES == 2);

    const Output &out;
    char *const spare;
    const int warpgroup;
    int borrowed = -1;

    __device__ Tile part_of(Tile tile, int epi_tile) const
    {
        int above = subtile_index(warpgroup, epi_tile / ACROSS) * SUBTILE_LINES;

        tile.row += above;
        tile.rows -= above;
        tile.column += epi_tile % ACROSS * EPI_TILE_N;
        return tile;
    }

    __device__ void fetch(const Tile &tile, int epi_tile) const
    {
        if (epi_tile < EPI_TILES)
            prefetch_epi_tile(out, part_of(tile, epi_tile), 0);
    }
};
