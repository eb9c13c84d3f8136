// A team's main loop for FP8.
#pragma once

#include "store_8.cuh"
#include "trim.cuh"

// A tile's steps, for a team with that many panels. Leaves the ring at the last.
template <int PANELS>
__device__ inline void run_steps(Sums &sums, Ring &ring, Writer &writer, const Tile &tile, int team)
{
    int last = uniform(tile.steps()) - 1, pause = 0;
    Partial partial = {};
    unsigned stage = describe<true>(ring.b_panel(0));

#pragma unroll 1
    for (int step = 0;; step++) {
        Factors factors(ring);
        Ring next = ring;
        unsigned next_stage;
        bool ready;
        auto look_ahead = [&] {
            next.advance();
            next_stage = describe<true>(next.b_panel(0));
            ready = next.is_full();
        };

        if (TERMS_START_EARLY && PANELS)
            trim_step(ring, tile, step, team, PANELS);
        if (PANELS == 2)
            multiply(sums, partial, factors, stage, team, 0, [] {});
        if (PANELS)
            multiply(sums, partial, factors, stage, team, PANELS - 1, look_ahead);
        else
            look_ahead();
        ring.release(ring.current(), step != last);
        if (step == pause || !ready) {
            if (step == pause)
                pause = writer.proceed(tile, ring, step, last);
            if (step == last)
                break;
            next.await_full();
        }
        ring = next;
        stage = next_stage;
    }
}

__device__ inline void consume(Shared &shared, Ring ring, const Output &out, int team)
{
    Writer writer(out, shared.outgoing[team][0], team);

    for (;; ring.advance()) {
        ring.await_full();

        Tile tile = ring.tile();
        int panels = uniform(count_panels(tile, team));
        if (!uniform(tile.rows))
            break;

        Sums sums = {};
        if (panels == 2)
            run_steps<2>(sums, ring, writer, tile, team);
        else if (panels == 1)
            run_steps<1>(sums, ring, writer, tile, team);
        else
            run_steps<0>(sums, ring, writer, tile, team);
        if (SCALING == ROW_SCALED)
            apply_row_scales(sums, Factors(ring), team, panels);
        writer.take(tile, sums, ring, panels);
    }
    writer.give_back(ring);
}
