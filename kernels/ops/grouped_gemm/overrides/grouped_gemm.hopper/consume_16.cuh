// A team's main loop for bf16 and f16.
#pragma once

#include "multiply_16.cuh"
#include "ring.cuh"
#include "store_16.cuh"

// A stage is released a step late, so that the tensor cores always have one queued.
__device__ inline void consume(Shared &shared, Ring ring, const Output &out, int team)
{
    Writer writer(out, shared.outgoing[team], team);
    Sums sums = {};

    for (;;) {
        ring.await_full();

        Tile tile = ring.tile();
        int rows = uniform(tile.rows), steps = uniform(tile.steps());
        if (!rows)
            break;
        tile.rows = rows;
#pragma unroll 1
        for (int step = 0; step < steps; step++) {
            ring.await_full();
            multiply(sums, ring.a_panels(), ring.b_panel(team), rows, step);
            await_earlier_steps();
            if (step)
                ring.release(ring.previous());
            ring.advance();
            writer.proceed(tile, step, steps);
        }
        await_sums(sums);
        ring.release(ring.previous());
        writer.take(tile, sums);
    }
    writer.finish();
}
