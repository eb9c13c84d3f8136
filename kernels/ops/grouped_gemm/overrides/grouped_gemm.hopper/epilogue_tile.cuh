// Writes one epilogue tile from registers, through shared memory, to out. An epilogue tile is as
// much of a warpgroup's result as fills one subtile.
#pragma once

#include "shared.cuh"
#include "tma.cuh"
#include "wgmma.cuh"

struct Output {
    const ovd_encoded_map *map; // used with TMA_STORE; the other fields are used without
    char *data;
    i64 group, row, column;
    int n;
};

// One thread's elements of an epilogue tile, in the output's dtype.
struct EpiTile {
    unsigned words[SUBTILE_BYTES / 4 / WARPGROUP_THREADS];
};

__device__ inline EpiTile convert_epi_tile(const Accumulators &acc, int index)
{
    EpiTile epi_tile;

#pragma unroll
    for (int i = 0; i < 16; i++) {
        int at = index * 16 + i;
        if constexpr (OUT_BYTES == 4)
            epi_tile.words[i] = __float_as_uint(acc[at]);
        else
            epi_tile.words[i] = round_pair(acc[2 * at], acc[2 * at + 1]);
    }
    return epi_tile;
}

// The byte offset in shared memory, with TMA's 128-byte swizzle. An epilogue tile that is wider
// than a line is two boxes.
__device__ inline unsigned swizzled_offset(unsigned row, unsigned column)
{
    unsigned line = column / LINE_COLUMNS * EPI_TILE_M + row;

    return line * LINE_BYTES + (column % LINE_COLUMNS * OUT_BYTES ^ row % 8 * 16);
}

__device__ inline void write_to_shared(const EpiTile &epi_tile, char *buffer)
{
    unsigned lane = threadIdx.x % 32, row = threadIdx.x % WARPGROUP_THREADS / 32 * 16;

#pragma unroll
    for (int i = 0; i < 4; i++) {
        const unsigned *words = epi_tile.words + 4 * i;
        if constexpr (OUT_BYTES == 4) {
            char *to = buffer + swizzled_offset(row + lane / 4, i * 8 + lane % 4 * 2);
            *reinterpret_cast<uint2 *>(to) = {words[0], words[1]};
            *reinterpret_cast<uint2 *>(to + 8 * LINE_BYTES) = {words[2], words[3]};
        } else {
            unsigned at = swizzled_offset(row + lane % 16, i * 16 + lane / 16 * 8);
            asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                             shared_address(buffer) + at),
                         "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                         : "memory");
        }
    }
}

// For accumulators that hold the transpose of the tile.
__device__ inline void write_to_shared_transposed(const EpiTile &epi_tile, char *buffer)
{
    unsigned lane = threadIdx.x % 32, column = threadIdx.x % WARPGROUP_THREADS / 32 * 16;

#pragma unroll
    for (int i = 0; i < 4; i++) {
        const unsigned *words = epi_tile.words + 4 * i;
        if constexpr (OUT_BYTES == 4) {
#pragma unroll
            for (int j = 0; j < 4; j++) {
                unsigned at = swizzled_offset(lane % 4 * 2 + j % 2, column + lane / 4 + j / 2 * 8);
                *reinterpret_cast<unsigned *>(buffer + at + i * 8 * LINE_BYTES) = words[j];
            }
        } else {
            unsigned at = swizzled_offset(lane / 16 * 8 + lane % 8, column + (lane & 8));
            asm volatile(
                "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                    shared_address(buffer) + at + i * 16 * LINE_BYTES),
                "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                : "memory");
        }
    }
}

// Unlike +=, red does not wait for the old value. Each element gets exactly one addition, so the
// result is still repeatable.
__device__ inline void add_to(char *element, float value)
{
    asm volatile("red.global.add.f32 [%0], %1;" ::"l"(__cvta_generic_to_global(element)),
                 "f"(value));
}

// Stores without TMA, for any layout of out. Adjacent threads follow its shorter stride.
__device__ inline void copy_elements(const Output &out, const Tile &part, int epi_tile,
                                     const char *buffer)
{
    constexpr int EACH = EPI_TILE_M * EPI_TILE_N / WARPGROUP_THREADS;
    unsigned thread = threadIdx.x % WARPGROUP_THREADS;
    bool down = out.row < out.column;
    int row = epi_tile * EPI_TILE_M + (down ? thread % EPI_TILE_M : thread / EPI_TILE_N * EACH);
    int column = down ? thread / EPI_TILE_M * EACH : thread % EPI_TILE_N;
    char *to = out.data + OUT_BYTES * (part.group * out.group + (part.row + row) * out.row +
                                       (part.column + column) * out.column);

#pragma unroll 4
    for (int i = 0; i < EACH; i++) {
        const char *from = buffer + swizzled_offset(unsigned(row) % EPI_TILE_M, column);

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

// Prefetches out into L2, because additions to it are slow if they miss.
__device__ inline void prefetch_epi_tile(const Output &out, const Tile &part, int epi_tile)
{
    if (ACCUMULATE && TMA_STORE && threadIdx.x % WARPGROUP_THREADS == 32 &&
        epi_tile * EPI_TILE_M < part.rows) {
#pragma unroll
        for (int column = 0; column < EPI_TILE_N; column += LINE_COLUMNS)
            prefetch(epi_tile_box(out.map, part, epi_tile, column));
    }
}

// The warpgroup must have written the epilogue tile to shared memory, and synchronised.
__device__ inline void store_epi_tile(const Output &out, const Tile &part, int epi_tile,
                                      const char *buffer)
{
    if (!TMA_STORE) {
        copy_elements(out, part, epi_tile, buffer);
    } else if (threadIdx.x % WARPGROUP_THREADS == 0) {
#pragma unroll
        for (int column = 0; column < EPI_TILE_N; column += LINE_COLUMNS) {
            store(epi_tile_box(out.map, part, epi_tile, column),
                  shared_address(buffer + swizzled_offset(0, column)));
        }
        commit_stores();
    }
}
