// The producer: one warp that finds the block's tiles and loads their operands into the ring.
#pragma once

#include "panel.cuh"
#include "ring.cuh"
#include "scales.cuh"
#include "schedule.cuh"
#include "tickets.cuh"

constexpr int A_LINES = A_BOX_LINES(A_DEEP), B_LINES = B_BOX_LINES(FP8);

// Up to this height, a tile's time is that of reading b.
constexpr int THIN_ROWS = 64;

// How long before a tile's end the next one is drawn.
constexpr int STEPS_TO_DRAW = 6;

struct Inputs {
    const ovd_encoded_map *a, *b;
};

// One step of `width` rows of a or columns of b, from `first` on.
template <bool DEEP, int LINES>
__device__ inline Box<LINES> panel_of(const ovd_encoded_map *map, int group, int first, int width,
                                      int term, int terms)
{
    return DEEP ? Box<LINES>(map, group, first, terms ? width : 0, term)
                : Box<LINES>(map, group, term, terms, first);
}

// Compiles to a lone thread's code, where a test of the lane would make TMA's issue a loop.
__device__ inline bool is_elected()
{
    unsigned elected;

    asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

// The cluster's blocks take turns to load a's panels for all.
__device__ inline void load_step(const Inputs &inputs, const Ring &ring, const Tile &tile, int n,
                                 int step, u64 b_policy)
{
    int a_group = DIVISION == BY_BATCH || DIVISION == BY_COUNT ? tile.group : 0;
    int b_group = DIVISION == BY_DEPTH ? 0 : tile.group;
    int first = TERMS_START_EARLY ? tile.first_term & -CHUNK : tile.first_term;
    int term = first + step * STEP, terms = tile.early_terms() + tile.terms - step * STEP;

    expect_bytes(ring.full(),
                 TEAMS * PANEL_BYTES + divide_up(tile.rows, A_LINES) * A_LINES * LINE_BYTES);
#pragma unroll
    for (int before = 0; before < TILE_COLUMNS; before += B_LINES) {
        int column = tile.column + before;
        load(panel_of<B_DEEP, B_LINES>(inputs.b, b_group, column, n - column, term, terms),
             ring.b_panel(0) + before * LINE_BYTES, ring.full(), b_policy);
    }
#pragma unroll
    for (int turn = 0; turn < MOST_ROWS / A_LINES; turn += CLUSTER) {
        int index = turn + rank_in_cluster(), above = index * A_LINES;
        if (above < tile.rows)
            load_for_all(panel_of<A_DEEP, A_LINES>(inputs.a, a_group, tile.row + above,
                                                   tile.rows - above, term, terms),
                         ring.a_panels() + above * LINE_BYTES, ring.full(), cache_policy(true));
    }
}

__device__ inline void feed(const Inputs &inputs, const Groups &groups, int most_rows, Ring ring,
                            Tickets tickets)
{
    Scheduler scheduler(groups, most_rows);
    Tile tile;

    do {
        tile = scheduler.find(tickets.current());

        u64 b_policy = cache_policy(!tile.alone || tile.rows > THIN_ROWS);
        for (int step = 0; step < tile.steps(); step++) {
            ring.await_empty();
            if (is_elected()) {
                if (step == 0)
                    ring.tile() = tile;
                if (tile.rows)
                    load_step(inputs, ring, tile, groups.n, step, b_policy);
                else
                    expect_bytes(ring.full(), 0);
            }
            if (FP8 && step == 0)
                pass_tile();
            ring.advance();
            if (tile.rows && step == max(tile.steps() - STEPS_TO_DRAW, 0))
                tickets.draw();
        }
    } while (tile.rows);
    ring.drain();
}
