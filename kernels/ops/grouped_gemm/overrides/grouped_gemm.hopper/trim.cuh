// Clears the terms of a step that are another group's. TMA cannot, where groups divide its lines.
#pragma once

#include "multiply_8.cuh"
#include "panel.cuh"

// The bytes of a word that lie before `end`, as a mask.
__device__ inline unsigned bytes_before(int end)
{
    return __funnelshift_lc(~0u, 0, 8 * max(end, 0));
}

__device__ inline void trim_line(char *panel, unsigned line, int first, int end)
{
#pragma unroll 1
    for (int at = 0; at < LINE_BYTES; at += 16) {
        if (at >= first && at + 16 <= end)
            continue;

        auto kept = [&](int i) {
            return bytes_before(end - at - i) & ~bytes_before(first - at - i);
        };
        uint4 &chunk = *reinterpret_cast<uint4 *>(panel + line * LINE_BYTES + (at ^ line % 8 * 16));
        uint4 old = chunk;
        chunk = {old.x & kept(0), old.y & kept(4), old.z & kept(8), old.w & kept(12)};
    }
}

// Both operands are cleared, since zero times NaN is NaN. Both teams clear b, and write the same
// bytes, so neither waits for the other.
__device__ inline void trim_step(const Ring &ring, const Tile &tile, int step, int team, int panels)
{
    int first = tile.early_terms() - step * STEP, end = first + tile.terms;
    unsigned thread = threadIdx.x % TEAM_THREADS;
    int own = thread / PANEL_LINES;

    static_assert(TILE_COLUMNS == TEAM_THREADS && TEAM_PANELS * PANEL_LINES == TEAM_THREADS);
    if (first <= 0 && end >= STEP)
        return;
    first = max(first, 0);
    end = min(end, STEP);
    trim_line(ring.panel(0), thread, first, end);
    if (own < panels)
        trim_line(ring.panel(TEAMS + panel_of_team(team, own)), thread % PANEL_LINES, first, end);
    show_to_tma();
    meet_team(team);
}
