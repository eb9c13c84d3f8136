// The tile scheduler: gives a block its tiles, one after another.
#pragma once

#include "config.cuh"

// Tiles are rasterised down a band of this many M tiles and then across, so that those in progress
// at one time share their operands in L2.
constexpr unsigned BAND = 2048 / TILE_M;

// Every warp works out the same tiles for itself.
class Scheduler
{
  public:
    // False once the block has had all its tiles.
    __device__ bool next(const Groups &groups, Tile &tile)
    {
        unsigned across = (groups.n + (TILE_N - 1u)) / TILE_N;
        auto count_m_tiles = [](Range rows) {
            return (rows.end - first_row(rows) + (TILE_M - 1u)) / TILE_M;
        };
        GroupInfo info;

        if (!scanner.find(groups, Thread().lane(), index / across, count_m_tiles, info))
            return false;
        tile = place(groups, info, index - info.first_m_tile * across, across);
        index += gridDim.x;
        return true;
    }

  private:
    GroupScanner scanner;
    unsigned index = blockIdx.x;

    __device__ static int first_row(Range rows)
    {
        return ROWS_START_EARLY ? rows.first & -CHUNK : rows.first;
    }

    // The tile with index `own` in its group.
    __device__ static Tile place(const Groups &groups, const GroupInfo &info, unsigned own,
                                 unsigned across)
    {
        unsigned top = own / across / BAND * BAND, height = min(BAND, info.m_tiles - top);
        unsigned inner = own - top * across;
        Range rows = info.rows, k_range = info.k_range;
        Tile tile;

        tile.group = info.group;
        tile.row = first_row(rows) + (top + inner % height) * TILE_M;
        tile.skipped_rows = ROWS_START_EARLY ? max(rows.first - tile.row, 0) : 0;
        tile.rows = min(rows.end - tile.row, TILE_M);
        tile.column = inner / height * TILE_N;
        tile.columns = min(groups.n - tile.column, TILE_N);
        tile.skipped_k = K_STARTS_EARLY ? k_range.first % CHUNK : 0;
        tile.k_start = k_range.first - tile.skipped_k;
        tile.k_count = k_range.first < k_range.end ? k_range.end - tile.k_start : 0;
        return tile;
    }
};
