// Hands a block its tiles.
#pragma once

#include "config.cuh"

// Tiles go down a band of this many before they go across, so that those in progress at one time
// share their operands in L2.
constexpr unsigned BAND = 2048 / TILE_M;

// Every warp works out the same tiles for itself.
class Scheduler
{
  public:
    // False once the block has had all its tiles.
    __device__ bool next(const Groups &groups, Tile &tile)
    {
        unsigned across = (groups.n + (TILE_N - 1u)) / TILE_N;
        auto count_strips = [](Share rows) {
            return (rows.end - first_row(rows) + (TILE_M - 1u)) / TILE_M;
        };
        Owner owner;

        if (!window.find(groups, Thread().lane(), index / across, count_strips, owner))
            return false;
        tile = place(groups, owner, index - owner.first_strip * across, across);
        index += gridDim.x;
        return true;
    }

  private:
    GroupWindow window;
    unsigned index = blockIdx.x;

    __device__ static int first_row(Share rows)
    {
        return ROWS_START_EARLY ? rows.first & -CHUNK : rows.first;
    }

    // The group's tile number `own`.
    __device__ static Tile place(const Groups &groups, const Owner &owner, unsigned own,
                                 unsigned across)
    {
        unsigned top = own / across / BAND * BAND, height = min(BAND, owner.strips - top);
        unsigned inner = own - top * across;
        Share rows = owner.rows, terms = owner.terms;
        Tile tile;

        tile.group = owner.group;
        tile.row = first_row(rows) + (top + inner % height) * TILE_M;
        tile.skipped_rows = ROWS_START_EARLY ? max(rows.first - tile.row, 0) : 0;
        tile.rows = min(rows.end - tile.row, TILE_M);
        tile.column = inner / height * TILE_N;
        tile.columns = min(groups.n - tile.column, TILE_N);
        tile.skipped_terms = TERMS_START_EARLY ? terms.first % CHUNK : 0;
        tile.first_term = terms.first - tile.skipped_terms;
        tile.terms = terms.first < terms.end ? terms.end - tile.first_term : 0;
        return tile;
    }
};
