// The producer: one warp that finds the block's tiles and loads their operands into the ring.
#pragma once

#include "panel.cuh"
#include "ring.cuh"
#include "schedule.cuh"

struct Inputs {
    const ovd_encoded_map *a, *b;
};

// One step of `width` rows of a or columns of b, from `first` on.
template <bool DEEP>
__device__ inline Panel panel_of(const ovd_encoded_map *map, int group, int first, int width,
                                 int term, int terms)
{
    return DEEP ? Panel(map, group, first, terms ? width : 0, term)
                : Panel(map, group, term, terms, first);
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
    int term = tile.first_term + step * STEP, terms = tile.terms - step * STEP;

    ring.expect((TEAMS + divide_up(tile.rows, PANEL_LINES)) * PANEL_BYTES);
#pragma unroll
    for (int team = 0; team < TEAMS; team++) {
        int column = tile.column + team * TEAM_COLUMNS;
        load(panel_of<B_DEEP>(inputs.b, b_group, column, n - column, term, terms),
             ring.b_panel(team), ring.full(), b_policy);
    }
#pragma unroll
    for (int turn = 0; turn < MOST_ROWS / PANEL_LINES; turn += CLUSTER) {
        int index = turn + rank_in_cluster(), above = index * PANEL_LINES;
        if (above < tile.rows)
            load_for_all(panel_of<A_DEEP>(inputs.a, a_group, tile.row + above, tile.rows - above,
                                          term, terms),
                         ring.a_panel(index), ring.full(), cache_policy(X_A_POLICY));
    }
}

__device__ inline void feed(const Inputs &inputs, const Groups &groups, int most_rows, Ring ring)
{
    Scheduler scheduler(groups, most_rows);
    Tile tile;

    do {
        tile = scheduler.next();

        u64 b_policy = cache_policy(tile.alone ? X_ALONE_POLICY : X_B_POLICY);
        for (int step = 0; step < tile.steps(); step++) {
            ring.await_empty();
            if (is_elected()) {
                if (step == 0)
                    ring.tile() = tile;
                if (tile.rows)
                    load_step(inputs, ring, tile, groups.n, step, b_policy);
                else
                    ring.expect(0);
            }
            ring.advance();
        }
    } while (tile.rows);
}
