// The epilogue. A team rounds a finished tile into spare registers, and writes it out a slab at a
// time while the tensor cores work on the next. A slab is the rows that fill one panel.
#pragma once

#include "multiply.cuh"
#include "panel.cuh"
#include "shared.cuh"

// There are spare registers for four slabs, so an f32 tile's first half is written at once. Without
// TMA, the addresses need those registers.
constexpr int FIRST_HELD = OUT_BYTES == 2 ? 0 : OUT_MAPPED ? SLABS - 4 : SLABS;

struct Output {
    const ovd_encoded_map *map; // with OUT_MAPPED; without it, the rest
    char *data;
    i64 group, row, column;
    int n;
};

// One thread's part.
struct Slab {
    unsigned words[PANEL_BYTES / 4 / TEAM_THREADS];
};

__device__ inline Slab slab_of(const Sums &sums, int index)
{
    Slab slab;

#pragma unroll
    for (int i = 0; i < 16; i++) {
        int at = index * 16 + i;
        if constexpr (OUT_BYTES == 4)
            slab.words[i] = __float_as_uint(sums[at]);
        else
            slab.words[i] = round_pair(sums[2 * at], sums[2 * at + 1]);
    }
    return slab;
}

// In a panel, with TMA's swizzle. An f32 slab is two boxes side by side.
__device__ inline unsigned offset_in_slab(unsigned row, unsigned column)
{
    unsigned line = column / LINE_COLUMNS * SLAB_ROWS + row;

    return line * LINE_BYTES + (column % LINE_COLUMNS * OUT_BYTES ^ row % 8 * 16);
}

// Undoes the transposition of the sums.
__device__ inline void lay_out(const Slab &slab, char *panel)
{
    unsigned lane = threadIdx.x % 32, column = threadIdx.x % TEAM_THREADS / 32 * 16;

#pragma unroll
    for (int i = 0; i < 4; i++) {
        const unsigned *words = slab.words + 4 * i;
        if constexpr (OUT_BYTES == 4) {
#pragma unroll
            for (int j = 0; j < 4; j++) {
                unsigned at = offset_in_slab(lane % 4 * 2 + j % 2, column + lane / 4 + j / 2 * 8);
                *reinterpret_cast<unsigned *>(panel + at + i * 8 * LINE_BYTES) = words[j];
            }
        } else {
            unsigned at = offset_in_slab(lane / 16 * 8 + lane % 8, column + (lane & 8));
            asm volatile(
                "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                    shared_address(panel) + at + i * 16 * LINE_BYTES),
                "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                : "memory");
        }
    }
}

// Registers cannot be indexed at run time, so each slab has a branch. The empty statement keeps the
// compiler from merging them, which would move the slabs to local memory.
template <int FIRST, int END, typename Get>
__device__ inline void lay_out_one(int index, Get get_slab, char *panel)
{
    if constexpr (FIRST < END) {
        if (index != FIRST)
            return lay_out_one<FIRST + 1, END>(index, get_slab, panel);
        lay_out(get_slab(FIRST), panel);
        asm volatile("" ::"n"(FIRST));
    }
}

// Unlike +=, it does not wait for the old value. Each element gets only one, so the bits never
// vary.
__device__ inline void add_to(char *element, float value)
{
    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(__cvta_generic_to_global(element)),
                 "f"(value));
}

// For any layout of out. Neighbouring threads follow its shorter stride.
__device__ inline void copy_elements(const Output &out, const Tile &part, int slab,
                                     const char *panel)
{
    constexpr int EACH = SLAB_ROWS * TEAM_COLUMNS / TEAM_THREADS;
    unsigned thread = threadIdx.x % TEAM_THREADS;
    bool down = out.row < out.column;
    int row = slab * SLAB_ROWS + (down ? thread % SLAB_ROWS : thread / TEAM_COLUMNS * EACH);
    int column = down ? thread / SLAB_ROWS * EACH : thread % TEAM_COLUMNS;
    char *to = out.data + OUT_BYTES * (part.group * out.group + (part.row + row) * out.row +
                                       (part.column + column) * out.column);

#pragma unroll 4
    for (int i = 0; i < EACH; i++) {
        const char *from = panel + offset_in_slab(unsigned(row) % SLAB_ROWS, column);

        if (row >= part.skipped_rows && row < part.rows && part.column + column < out.n) {
            if (ACCUMULATE)
                add_to(to, *reinterpret_cast<const float *>(from));
            else if (OUT_BYTES == 4)
                *reinterpret_cast<float *>(to) = *reinterpret_cast<const float *>(from);
            else
                *reinterpret_cast<short *>(to) = *reinterpret_cast<const short *>(from);
        }
        row += !down;
        column += down;
        to += OUT_BYTES * (down ? out.column : out.row);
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
                fetch(own_part(next), i);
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
    // Additions to out are slow if they miss L2. Fetching more than this ahead crowds it.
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

    __device__ void fetch(const Tile &part, int slab) const
    {
        if (ACCUMULATE && OUT_MAPPED && threadIdx.x % TEAM_THREADS == 32 &&
            slab * SLAB_ROWS < part.rows) {
#pragma unroll
            for (int column = 0; column < TEAM_COLUMNS; column += LINE_COLUMNS)
                prefetch(slab_box(out.map, part, slab, column));
        }
    }

    // Past the barrier, this panel is whole and the other one is free.
    __device__ void send()
    {
        fetch(tile, written + SLABS_AHEAD);
        if (OUT_MAPPED) {
            show_to_tma();
            await_stores();
        }
        asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "n"(TEAM_THREADS) : "memory");
        if (!OUT_MAPPED) {
            copy_elements(out, tile, written, panels[turn]);
        } else if (threadIdx.x % TEAM_THREADS == 0) {
#pragma unroll
            for (int column = 0; column < TEAM_COLUMNS; column += LINE_COLUMNS) {
                store(slab_box(out.map, tile, written, column),
                      shared_address(panels[turn] + offset_in_slab(0, column)));
            }
            commit_stores();
        }
        written++;
        turn ^= 1;
    }
};
