// A consumer warpgroup's main loop for FP8.
#pragma once

#include "epilogue_8.cuh"
#include "mask_k.cuh"

// Runs a tile's steps for a warpgroup that has SUBTILES subtiles of its rows. Leaves `pipeline` at
// the last step's stage, which is not released.
template <int SUBTILES>
__device__ inline void run_steps(Accumulators &acc, Pipeline &pipeline, Epilogue &epilogue,
                                 const Tile &tile, int warpgroup)
{
    int last = uniform(tile.steps()) - 1, pause = 0;
    Partial partial = {};
    unsigned stage = make_descriptor<true>(pipeline.b_subtile(0));

#pragma unroll 1
    for (int step = 0;; step++) {
        ScaleFragment scale_fragment(pipeline);
        Pipeline next = pipeline;
        unsigned next_stage;
        bool ready;
        auto look_ahead = [&] {
            next.advance();
            next_stage = make_descriptor<true>(next.b_subtile(0));
            ready = next.is_full();
        };

        if (K_STARTS_EARLY && SUBTILES)
            mask_step(pipeline, tile, step, warpgroup, SUBTILES);
        if (SUBTILES == 2)
            multiply(acc, partial, scale_fragment, stage, warpgroup, 0, [] {});
        if (SUBTILES)
            multiply(acc, partial, scale_fragment, stage, warpgroup, SUBTILES - 1, look_ahead);
        else
            look_ahead();
        pipeline.release(pipeline.current(), step != last);
        if (step == pause || !ready) {
            if (step == pause)
                pause = epilogue.proceed(tile, pipeline, step, last);
            if (step == last)
                break;
            next.await_full();
        }
        pipeline = next;
        stage = next_stage;
    }
}

__device__ inline void consume(Shared &shared, Pipeline pipeline, const Output &out, int warpgroup)
{
    Epilogue epilogue(out, shared.out_buffers[warpgroup][0], warpgroup);

    for (;; pipeline.advance()) {
        pipeline.await_full();

        Tile tile = pipeline.tile();
        int subtiles = uniform(count_subtiles(tile, warpgroup));
        if (!uniform(tile.rows))
            break;

        Accumulators acc = {};
        if (subtiles == 2)
            run_steps<2>(acc, pipeline, epilogue, tile, warpgroup);
        else if (subtiles == 1)
            run_steps<1>(acc, pipeline, epilogue, tile, warpgroup);
        else
            run_steps<0>(acc, pipeline, epilogue, tile, warpgroup);
        if (SCALING == ROW_SCALED)
            apply_row_scales(acc, ScaleFragment(pipeline), warpgroup, subtiles);
        epilogue.take(tile, acc, pipeline, subtiles);
    }
    epilogue.give_back(pipeline);
}
