// Says which part of which group a block's tile is, from the number of its cluster's tile.
#pragma once

#include "config.cuh"

// For a whole warp, with BY_COUNT. The planner sees only the room in groups that may be near empty.
__device__ inline int tallest_tile(const Groups &groups, int limit)
{
    int fullest = 1;

    for (int group = threadIdx.x % 32; group < groups.count; group += 32)
        fullest = max(fullest, min(groups.bounds[group * groups.stride], limit));
    return divide_up(__reduce_max_sync(ALL_LANES, fullest), PANEL_LINES) * PANEL_LINES;
}

// For one whole warp.
class Scheduler
{
  public:
    __device__ Scheduler(const Groups &groups, int most_rows) : groups(groups), most_rows(most_rows)
    {
    }

    // The numbers must rise.
    __device__ Tile find(unsigned index)
    {
        unsigned across = divide_up(groups.n, CLUSTER * TILE_COLUMNS);
        auto count_strips = [&](Share rows) {
            return divide_up(rows.end - first_row(rows), most_rows);
        };
        Owner owner;
        Tile tile = {};

        if (window.find(groups, threadIdx.x % 32, index / across, count_strips, owner))
            tile = place(owner, index - owner.first_strip * across, across);
        return tile;
    }

  private:
    // Tiles go down a band of up to this many strips before they go across, so that those in
    // progress at one time share their operands in L2.
    static constexpr unsigned BAND = 8;

    // Strips are cut at multiples of this: what wgmma can skip, or whole lines of a.
    static constexpr unsigned GRAIN = A_DEEP ? HEIGHT_STEP : PANEL_LINES;

    const Groups groups;
    const int most_rows;
    GroupWindow window;

    __device__ static int first_row(Share rows)
    {
        return ROWS_START_EARLY ? rows.first & -CHUNK : rows.first;
    }

    // The group's tile number `own`. Every other band goes backwards, to start where L2 is warm.
    __device__ Tile place(const Owner &owner, unsigned own, unsigned across) const
    {
        unsigned tallest = divide_up(owner.strips, divide_up(owner.strips, BAND));
        unsigned band = own / across / tallest, top = band * tallest;
        unsigned height = min(tallest, owner.strips - top), inner = own - top * across;
        unsigned span = band % 2 ? across - 1 - inner / height : inner / height;
        Tile tile;

        tile.group = owner.group;
        tile.column = (span * CLUSTER + rank_in_cluster()) * TILE_COLUMNS;
        tile.first_term = owner.terms.first;
        tile.terms = owner.terms.end - owner.terms.first;
        tile.alone = owner.strips == 1;
        cut_strip(owner, top + inner % height, tile);
        return tile;
    }

    // A group's strips are as equal as can be, so that none is too thin to hide its loads.
    __device__ static void cut_strip(const Owner &owner, unsigned strip, Tile &tile)
    {
        int first = first_row(owner.rows);
        unsigned grains = divide_up(owner.rows.end - first, GRAIN);
        unsigned each = grains / owner.strips, larger = grains % owner.strips;

        tile.row = first + (strip * each + min(strip, larger)) * GRAIN;
        tile.rows = min(int((each + (strip < larger)) * GRAIN), owner.rows.end - tile.row);
        tile.skipped_rows = max(owner.rows.first - tile.row, 0);
    }
};
