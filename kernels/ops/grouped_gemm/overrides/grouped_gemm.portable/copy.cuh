// Two ways to copy one step of one operand into shared memory. "Rows" here are a's rows or b's
// columns.
//
// An operand takes WIDTH lines of a stage. If it is K_MAJOR, a line is one row's TILE_K elements.
// If not, a line is 64 rows at one k, and each 64 lines make a subtile. Elements outside the tile's
// range of k become zeros. Rows outside the tile may hold anything, since nothing that is stored
// depends on them.
#pragma once

#include "widen.cuh"

// Only a copy of 16 bytes can bypass L1. A step of e4m3 is half a cache line, so fetch the rest.
#if SCALING == UNSCALED
#define CACHING "cg.shared.global"
#else
#define CACHING "ca.shared.global.L2::128B"
#endif

// The part of an operand that a tile needs.
struct OperandTile {
    const Element *origin;
    int width;
};

// Copies `bytes` of a chunk, and fills the rest with zeros.
__device__ inline void copy_chunk(const Operand &operand, unsigned to, const Element *from,
                                  int bytes, bool wanted)
{
    constexpr int SIZE = sizeof(Element);

    // compute-sanitizer counts a cp.async of any bytes as a read of the whole chunk.
    if (PARTIAL_CHUNK && from == operand.data + (operand.span & -CHUNK) && bytes && wanted) {
#pragma unroll 1
        for (int at = 0; at < CHUNK * SIZE; at += SIZE) {
            unsigned short value = at < bytes ? __ldg(from + at / SIZE) : 0;
            asm volatile("st.shared.b%2 [%0], %1;" ::"r"(to + at), "h"(value), "n"(8 * SIZE)
                         : "memory");
        }
        return;
    }
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0;\n"
                 "@p cp.async." CACHING " [%0], [%1], %4, %2; }" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(int(wanted)), "n"(CHUNK * SIZE)
                 : "memory");
}

// Copies an aligned operand with cp.async. Eight threads take a line, so each pass of the block
// copies LINES_PER_PASS lines. e4m3 is left for widen_stage to convert.
template <int WIDTH, bool K_MAJOR> class ChunkCopier
{
  public:
    __device__ void init(const Operand &operand, OperandTile source, int skipped_steps)
    {
        Thread thread;
        int line = thread.id / 8, along = thread.id % 8 * CHUNK;

        from = source.origin + line * pitch(operand) + along +
               skipped_steps * TILE_K * (K_MAJOR ? 1 : operand.k_stride);
        width_left = source.width - (K_MAJOR ? line : along);
    }

    // Copies one of `parts` shares of the step. The shares must be copied in order.
    __device__ void copy(const Operand &operand, Thread thread, unsigned stage, int k_count,
                         int part, int parts)
    {
        int line = thread.id / 8, chunk = thread.id % 8;
        unsigned to = stage + chunk_offset(line, chunk) + (FP8 ? narrow_offset(line) : 0);

#pragma unroll
        for (int i = part * COUNT / parts; i < (part + 1) * COUNT / parts; i++) {
            int down = i / SUBTILES * LINES_PER_PASS, along = i % SUBTILES * TILE_K;

            if (K_MAJOR)
                copy_chunk(operand, to + down * LINE_BYTES, from, bytes_in(k_count - chunk * CHUNK),
                           down < width_left);
            else
                copy_chunk(operand, to + (down + along) * LINE_BYTES, from + along,
                           line + down < k_count ? bytes_in(width_left - along) : 0, true);
            if (i % SUBTILES == SUBTILES - 1)
                from += K_MAJOR && i == COUNT - 1 ? TILE_K - down * pitch(operand)
                                                  : LINES_PER_PASS * pitch(operand);
            pin_pointer(from);
        }
    }

  private:
    static constexpr int COUNT = WIDTH / LINES_PER_PASS;
    static constexpr int SUBTILES = K_MAJOR ? 1 : WIDTH / TILE_K;
    static_assert(LINES_PER_PASS % 8 == 0 && TILE_K % LINES_PER_PASS == 0);

    const Element *from;
    int width_left;

    __device__ static i64 pitch(const Operand &operand)
    {
        return K_MAJOR ? operand.mn_stride : operand.k_stride;
    }

    __device__ static int bytes_in(int elements)
    {
        return int(sizeof(Element)) * min(max(elements, 0), CHUNK);
    }
};

// Copies through registers, for any strides, and converts e4m3 on the way. A warp takes a line at a
// time, with two elements for each lane.
template <int WIDTH, bool K_MAJOR>
__device__ inline void copy_elements(const Operand &operand, OperandTile source, unsigned stage,
                                     int skipped_k, int k_count)
{
    constexpr int LINES = K_MAJOR ? WIDTH : TILE_K;
    constexpr int BATCH = ALIGNED ? 2 : 8; // lines in flight: an aligned kernel has few registers
    static_assert(LINES % (BATCH * WARPS) == 0);
    i64 pitch = K_MAJOR ? operand.mn_stride : operand.k_stride,
        gap = K_MAJOR ? operand.k_stride : operand.mn_stride;
    auto in_k_range = [&](int k_index) { return k_index >= skipped_k && k_index < k_count; };
    auto is_row = [&](int row) { return row < source.width; };
    Thread thread;

#pragma unroll 1
    for (unsigned start = 0; start < WIDTH; start += BATCH * WARPS) {
        int line = start % LINES + thread.warp(),
            along = start / LINES * TILE_K + 2 * thread.lane();
        const Element *from = source.origin + line * pitch + along * gap;
        unsigned short values[BATCH][2];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            for (int j = 0; j < 2; j++) {
                bool inside = K_MAJOR ? is_row(line + i * WARPS) && in_k_range(along + j)
                                      : in_k_range(line + i * WARPS) && is_row(along + j);
                values[i][j] = inside ? __ldg(from + j * gap) : 0;
            }
            from += WARPS * pitch;
            pin_pointer(from);
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            unsigned to = stage +
                          chunk_offset(start + thread.warp() + i * WARPS, thread.lane() / 4) +
                          thread.lane() % 4 * 4;
            if (FP8)
                asm volatile("st.shared.b32 [%0], %1;" ::"r"(to),
                             "r"(widen_pair(values[i][0] | values[i][1] << 8, 0))
                             : "memory");
            else
                asm volatile("st.shared.v2.b16 [%0], {%1, %2};" ::"r"(to), "h"(values[i][0]),
                             "h"(values[i][1])
                             : "memory");
        }
    }
}
