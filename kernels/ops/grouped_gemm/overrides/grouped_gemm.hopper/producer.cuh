// The producer: one warp that finds the block's tiles and loads their operands with TMA.
#pragma once

#include "pipeline.cuh"
#include "scales.cuh"
#include "schedule.cuh"
#include "tma.cuh"
#include "work_counter.cuh"

constexpr int A_LINES = A_BOX_LINES(A_K_MAJOR), B_LINES = B_BOX_LINES(FP8);

// A tile with up to this many rows is bound by reading b.
constexpr int THIN_ROWS = 64;

// The next tile's index is fetched this many steps before a tile ends.
constexpr int FETCH_NEXT_STEPS = 6;

struct Inputs {
    const ovd_encoded_map *a, *b;
};

// The TMA box for one step of `width` rows of a or columns of b, starting at `first`.
template <bool K_MAJOR, int LINES>
__device__ inline Box<LINES> operand_box(const ovd_encoded_map *map, int group, int first,
                                         int width, int k_index, int k_count)
{
    return K_MAJOR ? Box<LINES>(map, group, first, k_count ? width : 0, k_index)
                   : Box<LINES>(map, group, k_index, k_count, first);
}

// With elect.sync the compiler knows that one thread runs the branch. After a test of the lane, it
// would wrap each TMA instruction in a loop.
__device__ inline bool elect_one()
{
    unsigned elected;

    asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

// Loads one stage. The cluster's blocks split a's boxes between them, and multicast each.
__device__ inline void load_step(const Inputs &inputs, const Pipeline &pipeline, const Tile &tile,
                                 int n, int step, u64 b_policy)
{
    int a_group = GROUPING == BATCHED || GROUPING == MASKED ? tile.group : 0;
    int b_group = GROUPING == GROUPED_K ? 0 : tile.group;
    int first = K_STARTS_EARLY ? tile.k_start & -CHUNK : tile.k_start;
    int k_index = first + step * TILE_K, k_count = tile.early_k() + tile.k_count - step * TILE_K;

    expect_bytes(pipeline.full(),
                 CONSUMERS * SUBTILE_BYTES + divide_up(tile.rows, A_LINES) * A_LINES * LINE_BYTES);
#pragma unroll
    for (int before = 0; before < TILE_N; before += B_LINES) {
        int column = tile.column + before;
        load(operand_box<B_K_MAJOR, B_LINES>(inputs.b, b_group, column, n - column, k_index,
                                             k_count),
             pipeline.b_subtile(0) + before * LINE_BYTES, pipeline.full(), b_policy);
    }
#pragma unroll
    for (int turn = 0; turn < MAX_TILE_M / A_LINES; turn += CLUSTER) {
        int index = turn + rank_in_cluster(), above = index * A_LINES;
        if (above < tile.rows)
            load_multicast(operand_box<A_K_MAJOR, A_LINES>(inputs.a, a_group, tile.row + above,
                                                           tile.rows - above, k_index, k_count),
                           pipeline.a_subtiles() + above * LINE_BYTES, pipeline.full(),
                           cache_policy(true));
    }
}

__device__ inline void produce(const Inputs &inputs, const Groups &groups, int max_rows,
                               Pipeline pipeline, WorkCounter work)
{
    Scheduler scheduler(groups, max_rows);
    Tile tile;

    do {
        tile = scheduler.find(work.current());

        u64 b_policy = cache_policy(!tile.sole_reader_of_b || tile.rows > THIN_ROWS);
        for (int step = 0; step < tile.steps(); step++) {
            pipeline.await_empty();
            if (elect_one()) {
                if (step == 0)
                    pipeline.tile() = tile;
                if (tile.rows)
                    load_step(inputs, pipeline, tile, groups.n, step, b_policy);
                else
                    expect_bytes(pipeline.full(), 0);
            }
            if (FP8 && step == 0)
                sync_producer_warps();
            pipeline.advance();
            if (tile.rows && step == max(tile.steps() - FETCH_NEXT_STEPS, 0))
                work.fetch_next();
        }
    } while (tile.rows);
    pipeline.drain();
}
