// The tile scheduler: maps the index of a cluster's tile to a block's group, rows and columns.
#pragma once

#include "config.cuh"

// The most rows that a tile needs with MASKED. The planner knows only the groups' capacity, and
// they may be nearly empty. A whole warp calls this.
__device__ inline int tallest_tile(const Groups &groups, int limit)
{
    int fullest = 1;

    for (int group = threadIdx.x % 32; group < groups.count; group += 32)
        fullest = max(fullest, min(groups.bounds[group * groups.stride], limit));
    return divide_up(__reduce_max_sync(ALL_LANES, fullest), SUBTILE_LINES) * SUBTILE_LINES;
}

// A whole warp uses it together.
class Scheduler
{
  public:
    __device__ Scheduler(const Groups &groups, int max_rows) : groups(groups), max_rows(max_rows)
    {
    }

    // Indices must increase from call to call.
    __device__ Tile find(unsigned index)
    {
        unsigned across = divide_up(groups.n, CLUSTER * TILE_N);
        auto count_m_tiles = [&](Range rows) {
            return divide_up(rows.end - first_row(rows), max_rows);
        };
        GroupInfo info;
        Tile tile = {};

        if (scanner.find(groups, threadIdx.x % 32, index / across, count_m_tiles, info))
            tile = place(info, index - info.first_m_tile * across, across);
        return tile;
    }

  private:
    // Tiles are rasterised down a band of up to this many M tiles and then across, so that those in
    // progress at one time share their operands in L2.
    static constexpr unsigned BAND = 8;

    // Tile heights are multiples of this: wgmma's granularity, or whole lines if a is M-major.
    static constexpr unsigned GRAIN = A_K_MAJOR ? HEIGHT_STEP : SUBTILE_LINES;

    const Groups groups;
    const int max_rows;
    GroupScanner scanner;

    __device__ static int first_row(Range rows)
    {
        return ROWS_START_EARLY ? rows.first & -CHUNK : rows.first;
    }

    // The tile with index `own` in its group. Odd bands go backwards, to start where L2 is warm.
    __device__ Tile place(const GroupInfo &info, unsigned own, unsigned across) const
    {
        unsigned tallest = divide_up(info.m_tiles, divide_up(info.m_tiles, BAND));
        unsigned band = own / across / tallest, top = band * tallest;
        unsigned height = min(tallest, info.m_tiles - top), inner = own - top * across;
        unsigned n_tile = band % 2 ? across - 1 - inner / height : inner / height;
        Tile tile;

        tile.group = info.group;
        tile.column = (n_tile * CLUSTER + rank_in_cluster()) * TILE_N;
        tile.k_start = info.k_range.first;
        tile.k_count = info.k_range.end - info.k_range.first;
        tile.sole_reader_of_b = info.m_tiles == 1;
        set_rows(info, top + inner % height, tile);
        return tile;
    }

    // A group's M tiles have nearly equal heights, so that none is too short to hide its loads.
    __device__ static void set_rows(const GroupInfo &info, unsigned m_tile, Tile &tile)
    {
        int first = first_row(info.rows);
        unsigned grains = divide_up(info.rows.end - first, GRAIN);
        unsigned each = grains / info.m_tiles, larger = grains % info.m_tiles;

        tile.row = first + (m_tile * each + min(m_tile, larger)) * GRAIN;
        tile.rows = min(int((each + (m_tile < larger)) * GRAIN), info.rows.end - tile.row);
        tile.skipped_rows = max(info.rows.first - tile.row, 0);
    }
};
