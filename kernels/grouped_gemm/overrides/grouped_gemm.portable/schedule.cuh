// Hands a block its tiles. The group sizes are read here, on the device, and are not trusted.
#pragma once

#include "config.cuh"

// Tiles go down a band of this many before they go across, so that those in progress at one time
// share their operands in L2.
constexpr unsigned BAND = 2048 / TILE_M;

template <typename T, typename Combine> __device__ inline T scan(int lane, T value, Combine combine)
{
    for (int distance = 1; distance < 32; distance *= 2) {
        T earlier = __shfl_up_sync(ALL_LANES, value, distance);
        if (lane >= distance)
            value = combine(value, earlier);
    }
    return value;
}

// Looks at a window of 32 groups, one to a lane. Every warp works out the same tiles for itself.
// A strip is a row of tiles.
class Scheduler
{
  public:
    // False once the block has had all its tiles.
    __device__ bool next(const Groups &groups, Tile &tile)
    {
        unsigned across = (groups.n + (TILE_N - 1u)) / TILE_N, strip = index / across;
        int lane = Thread().lane();

        for (; window <= groups.count; window += 32) {
            Share share = read_share(groups, lane);
            unsigned strips = count_strips(groups, lane, share);
            unsigned through =
                strips_before + scan(lane, strips, [](unsigned x, unsigned y) { return x + y; });
            unsigned reached = __ballot_sync(ALL_LANES, strip < through);

            if (reached) {
                int owner = __ffs(reached) - 1;
                share = {__shfl_sync(ALL_LANES, share.first, owner),
                         __shfl_sync(ALL_LANES, share.end, owner)};
                unsigned own = index - __shfl_sync(ALL_LANES, through - strips, owner) * across;
                tile = place(groups, window + owner, share, own,
                             __shfl_sync(ALL_LANES, strips, owner), across);
                index += gridDim.x;
                return true;
            }
            strips_before = __shfl_sync(ALL_LANES, through, 31);
            end_before = __shfl_sync(ALL_LANES, share.end, 31);
        }
        return false;
    }

  private:
    // A group's rows, or with BY_DEPTH its terms.
    struct Share {
        int first, end;
    };

    unsigned index = blockIdx.x, strips_before = 0;
    int window = 0, end_before = 0;

    // With BY_ROWS, one more group takes the rows past the last offset. It has no terms.
    __device__ Share read_share(const Groups &groups, int lane) const
    {
        int group = window + lane, size = DIVISION == BY_DEPTH ? groups.k : groups.m;
        int end = DIVISION == BY_ROWS && !ACCUMULATE ? size : 0;

        if (group < groups.count)
            end = DIVISION == BY_BATCH ? size : min(groups.bounds[group * groups.stride], size);
        if (DIVISION == BY_BATCH || DIVISION == BY_COUNT)
            return {0, max(end, 0)};
        end = scan(lane, max(end, end_before), [](int x, int y) { return max(x, y); });
        int first = __shfl_up_sync(ALL_LANES, end, 1);
        return {lane ? first : end_before, end};
    }

    __device__ unsigned count_strips(const Groups &groups, int lane, Share share) const
    {
        bool empty = share.first == share.end;

        if (DIVISION == BY_DEPTH) {
            bool idle = window + lane >= groups.count || (ACCUMULATE && empty);
            return idle ? 0 : (groups.m + (TILE_M - 1u)) / TILE_M;
        }
        int first = ROWS_START_EARLY ? share.first & -CHUNK : share.first;
        return empty ? 0 : (share.end - first + (TILE_M - 1u)) / TILE_M;
    }

    // The group's tile number `own`.
    __device__ static Tile place(const Groups &groups, int group, Share share, unsigned own,
                                 unsigned strips, unsigned across)
    {
        unsigned top = own / across / BAND * BAND, height = min(BAND, strips - top);
        unsigned inner = own - top * across;
        Share rows = DIVISION == BY_DEPTH ? Share{0, groups.m} : share;
        Share terms = DIVISION == BY_DEPTH ? share : Share{0, group < groups.count ? groups.k : 0};
        Tile tile;

        tile.group = group < groups.count ? group : 0;
        tile.row =
            (ROWS_START_EARLY ? rows.first & -CHUNK : rows.first) + (top + inner % height) * TILE_M;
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
