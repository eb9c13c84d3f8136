// The way out for a slab: the part of a team's sums that fills one panel.
#pragma once

#include "panel.cuh"
#include "shared.cuh"
#include "wgmma.cuh"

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

// In a panel, with TMA's swizzle. A slab wider than a line is two boxes side by side.
__device__ inline unsigned offset_in_slab(unsigned row, unsigned column)
{
    unsigned line = column / LINE_COLUMNS * SLAB_ROWS + row;

    return line * LINE_BYTES + (column % LINE_COLUMNS * OUT_BYTES ^ row % 8 * 16);
}

__device__ inline void lay_out_upright(const Slab &slab, char *panel)
{
    unsigned lane = threadIdx.x % 32, row = threadIdx.x % TEAM_THREADS / 32 * 16;

#pragma unroll
    for (int i = 0; i < 4; i++) {
        const unsigned *words = slab.words + 4 * i;
        if constexpr (OUT_BYTES == 4) {
            char *to = panel + offset_in_slab(row + lane / 4, i * 8 + lane % 4 * 2);
            *reinterpret_cast<uint2 *>(to) = {words[0], words[1]};
            *reinterpret_cast<uint2 *>(to + 8 * LINE_BYTES) = {words[2], words[3]};
        } else {
            unsigned at = offset_in_slab(row + lane % 16, i * 16 + lane / 16 * 8);
            asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                             shared_address(panel) + at),
                         "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                         : "memory");
        }
    }
}

// For sums that are the transpose of the tile.
__device__ inline void lay_out_turned(const Slab &slab, char *panel)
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
    constexpr int EACH = SLAB_ROWS * SLAB_COLUMNS / TEAM_THREADS;
    unsigned thread = threadIdx.x % TEAM_THREADS;
    bool down = out.row < out.column;
    int row = slab * SLAB_ROWS + (down ? thread % SLAB_ROWS : thread / SLAB_COLUMNS * EACH);
    int column = down ? thread / SLAB_ROWS * EACH : thread % SLAB_COLUMNS;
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

// Additions to out are slow if they miss L2.
__device__ inline void fetch_slab(const Output &out, const Tile &part, int slab)
{
    if (ACCUMULATE && OUT_MAPPED && threadIdx.x % TEAM_THREADS == 32 &&
        slab * SLAB_ROWS < part.rows) {
#pragma unroll
        for (int column = 0; column < SLAB_COLUMNS; column += LINE_COLUMNS)
            prefetch(slab_box(out.map, part, slab, column));
    }
}

// For a team that has laid out the slab, and met.
__device__ inline void send_slab(const Output &out, const Tile &part, int slab, const char *panel)
{
    if (!OUT_MAPPED) {
        copy_elements(out, part, slab, panel);
    } else if (threadIdx.x % TEAM_THREADS == 0) {
#pragma unroll
        for (int column = 0; column < SLAB_COLUMNS; column += LINE_COLUMNS) {
            store(slab_box(out.map, part, slab, column),
                  shared_address(panel + offset_in_slab(0, column)));
        }
        commit_stores();
    }
}
