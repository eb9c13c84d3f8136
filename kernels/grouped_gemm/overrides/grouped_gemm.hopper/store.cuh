// The epilogue. A team rounds a finished tile into spare registers, and writes it out a slab at a
// time while the tensor cores work on the next. A slab is the rows that fill one panel.
#pragma once

#include "multiply.cuh"
#include "panel.cuh"
#include "round.cuh"

constexpr int SLAB_ROWS = PANEL_BYTES / (TEAM_COLUMNS * OUT_BYTES), SLABS = MOST_ROWS / SLAB_ROWS;
constexpr int LINE_COLUMNS = LINE_BYTES / OUT_BYTES;

// There are registers for this many, so half of a full f32 tile is written at once.
constexpr int HELD_SLABS = OUT_BYTES == 2 || OUT_MAPPED ? 4 : 2;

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

// For any layout of out. Neighbouring threads follow its shorter stride.
__device__ inline void copy_elements(const Output &out, const Tile &part, const char *panel)
{
    constexpr int EACH = SLAB_ROWS * TEAM_COLUMNS / TEAM_THREADS;
    unsigned thread = threadIdx.x % TEAM_THREADS;
    bool down = out.row < out.column;
    int row = down ? thread % SLAB_ROWS : thread / TEAM_COLUMNS * EACH;
    int column = down ? thread / SLAB_ROWS * EACH : thread % TEAM_COLUMNS;
    char *to = out.data + OUT_BYTES * (part.group * out.group + (part.row + row) * out.row +
                                       (part.column + column) * out.column);

#pragma unroll 4
    for (int i = 0; i < EACH; i++) {
        const char *from = panel + offset_in_slab(row, column);

        if (row >= part.skipped_rows && row < part.rows && part.column + column < out.n) {
            if (ACCUMULATE)
                *reinterpret_cast<float *>(to) += *reinterpret_cast<const float *>(from);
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
        tile = finished;
        tile.column += team * TEAM_COLUMNS;
        written = 0;
#pragma unroll
        for (int i = 0; i < HELD_SLABS; i++)
            held[i] = slab_of(sums, i);
#pragma unroll 1
        for (int index = HELD_SLABS; index < SLABS && index * SLAB_ROWS < tile.rows; index++) {
#pragma unroll
            for (int i = HELD_SLABS; i < SLABS; i++) {
                if (i == index)
                    lay_out(slab_of(sums, i), panels[turn]);
            }
            send(index);
        }
    }

    // False if no slab was held.
    __device__ bool write_one()
    {
        if (written * SLAB_ROWS >= min(tile.rows, HELD_SLABS * SLAB_ROWS))
            return false;
#pragma unroll
        for (int i = 0; i < HELD_SLABS; i++) {
            if (i == written)
                lay_out(held[i], panels[turn]);
        }
        send(written++);
        return true;
    }

    __device__ void finish()
    {
        flush();
        await_stores();
    }

  private:
    const Output &out;
    char (&panels)[2][PANEL_BYTES];
    const int team;
    Slab held[HELD_SLABS];
    Tile tile = {};
    int written = 0, turn = 0;

    __device__ void flush()
    {
#pragma unroll 1
        while (write_one()) {
        }
    }

    // Past the barrier, this panel is whole and the other one is free.
    __device__ void send(int index)
    {
        Tile part = tile;

        part.row += index * SLAB_ROWS;
        part.rows -= index * SLAB_ROWS;
        part.skipped_rows -= index * SLAB_ROWS;
        if (OUT_MAPPED) {
            show_to_tma();
            await_stores();
        }
        asm volatile("bar.sync %0, %1;" ::"r"(1 + team), "n"(TEAM_THREADS) : "memory");
        if (!OUT_MAPPED)
            copy_elements(out, part, panels[turn]);
        else if (threadIdx.x % TEAM_THREADS == 0)
            store_boxes(part);
        turn ^= 1;
    }

    __device__ void store_boxes(const Tile &part) const
    {
#pragma unroll
        for (int column = 0; column < TEAM_COLUMNS; column += LINE_COLUMNS) {
            store(Box<SLAB_ROWS>(out.map, DIVISION == BY_ROWS ? 0 : part.group, part.row, part.rows,
                                 part.column + column),
                  shared_address(panels[turn] + offset_in_slab(0, column)));
        }
        commit_stores();
    }
};
