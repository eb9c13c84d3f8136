// When FP8 tiles are written: at once, as no registers are spare. So that a team need not wait for
// TMA to read each slab, it borrows its own panels of a in the tile's last stage.
#pragma once

#include "multiply_8.cuh"
#include "slab.cuh"

class Writer
{
  public:
    __device__ Writer(const Output &out, char *spare, int team) : out(out), spare(spare), team(team)
    {
    }

    // At the tile's last stage, which is now this writer's to release.
    __device__ void take(const Tile &tile, const Sums &sums, const Ring &ring, int panels)
    {
#pragma unroll
        for (int slab = 0; slab < SLABS && slab / ACROSS < panels; slab++) {
            int turn = panels == 1 ? slab % 2 : slab % 3;
            char *panel = turn ? ring.panel(TEAMS + panel_of_team(team, turn - 1)) : spare;

            if (slab == 0 || slab > panels) {
                if (panels == 1)
                    await_stores<1>();
                else
                    await_stores<2>();
                meet_team(team);
            }
            lay_out_upright(slab_of(sums, slab), panel);
            fetch(tile, slab + SLABS_AHEAD);
            if (OUT_MAPPED)
                show_to_tma();
            meet_team(team);
            send_slab(out, part_of(tile, slab), 0, panel);
        }
        borrowed = ring.current();
    }

    // After the next tile's first step. Returns the step after which to call again, up to its last.
    __device__ int proceed(const Tile &next, const Ring &ring, int step, int last)
    {
        constexpr int STEPS_TO_FETCH = 8;
        int fetch_step = ACCUMULATE ? max(last - STEPS_TO_FETCH, 0) : last;

        if (step == 0)
            give_back(ring);
        if (ACCUMULATE && step == fetch_step) {
#pragma unroll 1
            for (int slab = 0; slab < SLABS_AHEAD; slab++)
                fetch(next, slab);
        }
        return step < fetch_step ? fetch_step : last;
    }

    __device__ void give_back(const Ring &ring) const
    {
        await_stores();
        __syncwarp();
        ring.release(borrowed, borrowed >= 0);
    }

  private:
    static constexpr int ACROSS = TILE_COLUMNS / SLAB_COLUMNS;
    static constexpr int SLABS_AHEAD = 2;
    static_assert(TEAM_PANELS == 2);

    const Output &out;
    char *const spare;
    const int team;
    int borrowed = -1;

    __device__ Tile part_of(Tile tile, int slab) const
    {
        int above = panel_of_team(team, slab / ACROSS) * PANEL_LINES;

        tile.row += above;
        tile.rows -= above;
        tile.column += slab % ACROSS * SLAB_COLUMNS;
        return tile;
    }

    __device__ void fetch(const Tile &tile, int slab) const
    {
        if (slab < SLABS)
            fetch_slab(out, part_of(tile, slab), 0);
    }
};
