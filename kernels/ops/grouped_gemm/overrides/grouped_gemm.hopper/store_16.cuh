// When bf16 and f16 tiles are written. A team rounds a finished tile into spare registers, and
// writes it out a slab at a time while the tensor cores work on the next.
#pragma once

#include "slab.cuh"

// There are spare registers for four slabs, so an f32 tile's first half is written at once. Without
// TMA, the addresses need those registers.
constexpr int FIRST_HELD = OUT_BYTES == 2 ? 0 : OUT_MAPPED ? SLABS - 4 : SLABS;

// Registers cannot be indexed at run time, so each slab has a branch. The empty statement keeps the
// compiler from merging them, which would move the slabs to local memory.
template <int FIRST, int END, typename Get>
__device__ inline void lay_out_one(int index, Get get_slab, char *panel)
{
    if constexpr (FIRST < END) {
        if (index != FIRST)
            return lay_out_one<FIRST + 1, END>(index, get_slab, panel);
        lay_out_turned(get_slab(FIRST), panel);
        asm volatile("" ::"n"(FIRST));
    }
}

class Writer
{
  public:
    __device__ Writer(const Output &out, char (&panels)[2][PANEL_BYTES], int team)
        : out(out), panels(panels), team(team)
    {
    }

    __device__ void take(const Tile &finished, const Sums &sums)
    {
        flush();
        tile = own_part(finished);
        written = 0;
#pragma unroll
        for (int i = FIRST_HELD; i < SLABS; i++)
            held[i] = slab_of(sums, i);
#pragma unroll 1
        while (written < FIRST_HELD && has_more()) {
            lay_out_one<0, FIRST_HELD>(
                written, [&](int i) { return slab_of(sums, i); }, panels[turn]);
            send();
        }
    }

    // For each step of the next tile. All blocks finish tiles at about the same time, so the slabs
    // are spread over the steps: in a burst they would hold up the loads.
    __device__ void proceed(const Tile &next, int step, int steps)
    {
        constexpr int STEPS_TO_FETCH = 4, LONGEST_PAUSE = 8;

        if (step == max(steps - STEPS_TO_FETCH, 0)) {
#pragma unroll
            for (int i = 0; i < SLABS_AHEAD; i++)
                fetch_slab(out, own_part(next), i);
        }
        if (FIRST_HELD < SLABS && step >= (written - FIRST_HELD) * min(steps / 4, LONGEST_PAUSE) &&
            has_more())
            write_held();
    }

    __device__ void finish()
    {
        flush();
        await_stores();
    }

  private:
    // Fetching more than this ahead crowds L2.
    static constexpr int SLABS_AHEAD = 2;

    const Output &out;
    char (&panels)[2][PANEL_BYTES];
    const int team;
    Slab held[SLABS];
    Tile tile = {};
    int written = 0, turn = 0;

    __device__ Tile own_part(Tile whole) const
    {
        whole.column += team * TEAM_COLUMNS;
        return whole;
    }

    __device__ bool has_more() const
    {
        return written * SLAB_ROWS < tile.rows;
    }

    __device__ void write_held()
    {
        lay_out_one<FIRST_HELD, SLABS>(
            written, [&](int i) { return held[i]; }, panels[turn]);
        send();
    }

    __device__ void flush()
    {
#pragma unroll 1
        while (FIRST_HELD < SLABS && has_more())
            write_held();
    }

    // Past the barrier, this panel is whole and the other one is free.
    __device__ void send()
    {
        fetch_slab(out, tile, written + SLABS_AHEAD);
        if (OUT_MAPPED) {
            show_to_tma();
            await_stores();
        }
        meet_team(team);
        send_slab(out, tile, written, panels[turn]);
        written++;
        turn ^= 1;
    }
};
