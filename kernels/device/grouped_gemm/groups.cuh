// Finds the group that owns a strip: a row of tiles, counted through all groups. The groups' sizes
// are read here, on the device, and are not trusted.
#pragma once

#include "terms.h"

constexpr unsigned ALL_LANES = ~0u;

struct Groups {
    const int *bounds; // offs or counts
    long long stride;
    int count, m, n, k;
};

// A group's rows, or with BY_DEPTH its terms.
struct Share {
    int first, end;
};

// With BY_ROWS, the rows past the last offset are one more share, of group 0 and with no terms.
struct Owner {
    int group;
    Share rows, terms;
    unsigned first_strip, strips;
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

// A whole warp looks at a window of 32 groups, one to a lane. The window only moves on.
class GroupWindow
{
  public:
    // False if there is no such strip. `count_strips` says how many some rows make.
    template <typename Count>
    __device__ bool find(const Groups &groups, int lane, unsigned strip, Count count_strips,
                         Owner &owner)
    {
        for (; window <= groups.count; window += 32) {
            Share share = read_share(groups, lane);
            bool empty = share.first == share.end;
            bool idle = DIVISION == BY_DEPTH
                            ? window + lane >= groups.count || (ACCUMULATE && empty)
                            : empty;
            unsigned strips = idle ? 0 : count_strips(rows_of(groups, share));
            unsigned through =
                strips_before + scan(lane, strips, [](unsigned x, unsigned y) { return x + y; });
            unsigned reached = __ballot_sync(ALL_LANES, strip < through);

            if (reached) {
                int from = __ffs(reached) - 1, group = window + from;

                share = {__shfl_sync(ALL_LANES, share.first, from),
                         __shfl_sync(ALL_LANES, share.end, from)};
                owner.group = group < groups.count ? group : 0;
                owner.rows = rows_of(groups, share);
                owner.terms = share;
                if (DIVISION != BY_DEPTH)
                    owner.terms = {0, group < groups.count ? groups.k : 0};
                owner.first_strip = __shfl_sync(ALL_LANES, through - strips, from);
                owner.strips = __shfl_sync(ALL_LANES, strips, from);
                return true;
            }
            strips_before = __shfl_sync(ALL_LANES, through, 31);
            end_before = __shfl_sync(ALL_LANES, share.end, 31);
        }
        return false;
    }

  private:
    unsigned strips_before = 0;
    int window = 0, end_before = 0;

    __device__ static Share rows_of(const Groups &groups, Share share)
    {
        return DIVISION == BY_DEPTH ? Share{0, groups.m} : share;
    }

    __device__ Share read_share(const Groups &groups, int lane) const
    {
        int group = window + lane, size = DIVISION == BY_DEPTH ? groups.k : groups.m;
        int end = DIVISION == BY_ROWS && !ACCUMULATE ? size : 0;

        if (group < groups.count)
            end = DIVISION == BY_BATCH ? size : min(groups.bounds[group * groups.stride], size);
        if (DIVISION == BY_BATCH || DIVISION == BY_COUNT)
            return {0, max(end, 0)};
        if (DIVISION == BY_DEPTH && SCALING == BLOCK_SCALED)
            end &= -SCALE_BLOCK;
        end = scan(lane, max(end, end_before), [](int x, int y) { return max(x, y); });
        int first = __shfl_up_sync(ALL_LANES, end, 1);
        return {lane ? first : end_before, end};
    }
};
