// A consumer warpgroup's main loop for bf16 and f16.
#pragma once

#include "epilogue_16.cuh"
#include "mma_16.cuh"
#include "pipeline.cuh"

// Each stage is released one step late, so that the tensor cores always have a wgmma queued.
__device__ inline void consume(Shared &shared, Pipeline pipeline, const Output &out, int warpgroup)
{
    Epilogue epilogue(out, shared.out_buffers[warpgroup], warpgroup);
    Accumulators acc = {};

    for (;;) {
        pipeline.await_full();

        Tile tile = pipeline.tile();
        int rows = uniform(tile.rows), steps = uniform(tile.steps());
        if (!rows)
            break;
        tile.rows = rows;
#pragma unroll 1
        for (int step = 0; step < steps; step++) {
            pipeline.await_full();
            multiply(acc, pipeline.a_subtiles(), pipeline.b_subtile(warpgroup), rows, step);
            await_earlier_steps();
            if (step)
                pipeline.release(pipeline.previous());
            pipeline.advance();
            epilogue.proceed(tile, step, steps);
        }
        await_accumulators(acc);
        pipeline.release(pipeline.previous());
        epilogue.take(tile, acc);
    }
    epilogue.finish();
}
