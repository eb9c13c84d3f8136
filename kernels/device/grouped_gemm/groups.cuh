// Finds the group that owns an M tile: a row of output tiles, numbered through all the groups. The
// groups' sizes are read here, on the device, and are clamped because nothing has checked them.
#pragma once

#include "constants.h"

constexpr unsigned ALL_LANES = ~0u;

struct Groups {
    const int *bounds; // offs or counts
    long long stride;
    int count, m, n, k;
};

// A group's rows, or with GROUPED_K its part of k. `end` is exclusive.
struct Range {
    int first, end;
};

// With GROUPED_M, the rows past the last offset count as an extra group. It has index 0 and an
// empty k_range, so those rows become zeros.
struct GroupInfo {
    int group;
    Range rows, k_range;
    unsigned first_m_tile, m_tiles;
};

template <typename T, typename Combine> __device__ inline T scan(int lane, T value, Combine combine)
{
    for (int distance = 1; distance < 32; distance *= 2) {
        T earlier = __shfl_up_sync(ALL_LANES, value, distance);
        if (lane >= distance)
            value = combine(value, earlier);
    }
    return value;
}

// A warp scans 32 groups at a time, one for each lane. The scan only moves forwards.
class GroupScanner
{
  public:
    // False if there is no such M tile. `count_m_tiles` gives the M tiles in a range of rows.
    template <typename Count>
    __device__ bool find(const Groups &groups, int lane, unsigned m_tile, Count count_m_tiles,
                         GroupInfo &info)
    {
        for (; first_group <= groups.count; first_group += 32) {
            Range range = read_range(groups, lane);
            bool empty = range.first == range.end;
            bool idle = GROUPING == GROUPED_K
                            ? first_group + lane >= groups.count || (ACCUMULATE && empty)
                            : empty;
            unsigned m_tiles = idle ? 0 : count_m_tiles(rows_of(groups, range));
            unsigned through =
                m_tiles_before + scan(lane, m_tiles, [](unsigned x, unsigned y) { return x + y; });
            unsigned reached = __ballot_sync(ALL_LANES, m_tile < through);

            if (reached) {
                int from = __ffs(reached) - 1, group = first_group + from;

                range = {__shfl_sync(ALL_LANES, range.first, from),
                         __shfl_sync(ALL_LANES, range.end, from)};
                info.group = group < groups.count ? group : 0;
                info.rows = rows_of(groups, range);
                info.k_range = range;
                if (GROUPING != GROUPED_K)
                    info.k_range = {0, group < groups.count ? groups.k : 0};
                info.first_m_tile = __shfl_sync(ALL_LANES, through - m_tiles, from);
                info.m_tiles = __shfl_sync(ALL_LANES, m_tiles, from);
                return true;
            }
            m_tiles_before = __shfl_sync(ALL_LANES, through, 31);
            end_before = __shfl_sync(ALL_LANES, range.end, 31);
        }
        return false;
    }

  private:
    unsigned m_tiles_before = 0;
    int first_group = 0, end_before = 0;

    __device__ static Range rows_of(const Groups &groups, Range range)
    {
        return GROUPING == GROUPED_K ? Range{0, groups.m} : range;
    }

    __device__ Range read_range(const Groups &groups, int lane) const
    {
        int group = first_group + lane, size = GROUPING == GROUPED_K ? groups.k : groups.m;
        int end = GROUPING == GROUPED_M && !ACCUMULATE ? size : 0;

        if (group < groups.count)
            end = GROUPING == BATCHED ? size : min(groups.bounds[group * groups.stride], size);
        if (GROUPING == BATCHED || GROUPING == MASKED)
            return {0, max(end, 0)};
        if (GROUPING == GROUPED_K && SCALING == BLOCK_SCALED)
            end &= -SCALE_BLOCK;
        end = scan(lane, max(end, end_before), [](int x, int y) { return max(x, y); });
        int first = __shfl_up_sync(ALL_LANES, end, 1);
        return {lane ? first : end_before, end};
    }
};
