// Two ways to copy one step of one operand into shared memory.
//
// An operand's part of a stage is WIDTH lines. If it is DEEP, a line is one row's terms. If not, a
// line is one term of 64 rows, and each 64 lines make a panel. Terms outside the tile's own become
// zeros. Rows outside it may hold anything, since nothing that is stored depends on them.
#pragma once

#include "widen.cuh"

// Only a copy of 16 bytes can bypass L1. A step of e4m3 is half a cache line, so fetch the rest.
#if SCALING == UNSCALED
#define CACHING "cg.shared.global"
#else
#define CACHING "ca.shared.global.L2::128B"
#endif

// The part of an operand that a tile needs.
struct Strip {
    const Element *corner;
    int width;
};

// Copies `bytes` of a chunk, and fills the rest with zeros.
__device__ inline void copy_chunk(const Operand &operand, unsigned to, const Element *from,
                                  int bytes, bool wanted)
{
    constexpr int SIZE = sizeof(Element);

    // compute-sanitizer counts a cp.async of any bytes as a read of the whole chunk.
    if (OVERHANG && from == operand.data + (operand.span & -CHUNK) && bytes && wanted) {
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

// With cp.async, for an aligned operand. Eight threads take a line, so the block takes a sweep of
// lines at a time. It leaves e4m3 for widen_stage.
template <int WIDTH, bool DEEP> class ChunkCopier
{
  public:
    __device__ void aim(const Operand &operand, Strip strip, int skipped_steps)
    {
        Thread thread;
        int line = thread.id / 8, along = thread.id % 8 * CHUNK;

        from = strip.corner + line * pitch(operand) + along +
               skipped_steps * STEP * (DEEP ? 1 : operand.deep);
        width_left = strip.width - (DEEP ? line : along);
    }

    // One of `parts` shares of the step. They must be asked for in order.
    __device__ void copy(const Operand &operand, Thread thread, unsigned stage, int terms, int part,
                         int parts)
    {
        int line = thread.id / 8, chunk = thread.id % 8;
        unsigned to = stage + chunk_offset(line, chunk) + (FP8 ? narrow_offset(line) : 0);

#pragma unroll
        for (int i = part * COUNT / parts; i < (part + 1) * COUNT / parts; i++) {
            int down = i / PANELS * SWEEP, along = i % PANELS * STEP;

            if (DEEP)
                copy_chunk(operand, to + down * LINE_BYTES, from, bytes_in(terms - chunk * CHUNK),
                           down < width_left);
            else
                copy_chunk(operand, to + (down + along) * LINE_BYTES, from + along,
                           line + down < terms ? bytes_in(width_left - along) : 0, true);
            if (i % PANELS == PANELS - 1)
                from +=
                    DEEP && i == COUNT - 1 ? STEP - down * pitch(operand) : SWEEP * pitch(operand);
            keep_running(from);
        }
    }

  private:
    static constexpr int COUNT = WIDTH / SWEEP;
    static constexpr int PANELS = DEEP ? 1 : WIDTH / STEP;
    static_assert(SWEEP % 8 == 0 && STEP % SWEEP == 0);

    const Element *from;
    int width_left;

    __device__ static i64 pitch(const Operand &operand)
    {
        return DEEP ? operand.wide : operand.deep;
    }

    __device__ static int bytes_in(int elements)
    {
        return int(sizeof(Element)) * min(max(elements, 0), CHUNK);
    }
};

// Through registers, for any strides. A warp takes a line at a time, two elements to a lane. It
// widens e4m3 on the way.
template <int WIDTH, bool DEEP>
__device__ inline void copy_elements(const Operand &operand, Strip strip, unsigned stage,
                                     int skipped_terms, int terms)
{
    constexpr int LINES = DEEP ? WIDTH : STEP;
    constexpr int BATCH = ALIGNED ? 2 : 8; // lines in flight: an aligned kernel has few registers
    static_assert(LINES % (BATCH * WARPS) == 0);
    i64 pitch = DEEP ? operand.wide : operand.deep, gap = DEEP ? operand.deep : operand.wide;
    auto is_term = [&](int term) { return term >= skipped_terms && term < terms; };
    auto is_row = [&](int row) { return row < strip.width; };
    Thread thread;

#pragma unroll 1
    for (unsigned start = 0; start < WIDTH; start += BATCH * WARPS) {
        int line = start % LINES + thread.warp(), along = start / LINES * STEP + 2 * thread.lane();
        const Element *from = strip.corner + line * pitch + along * gap;
        unsigned short values[BATCH][2];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            for (int j = 0; j < 2; j++) {
                bool inside = DEEP ? is_row(line + i * WARPS) && is_term(along + j)
                                   : is_term(line + i * WARPS) && is_row(along + j);
                values[i][j] = inside ? __ldg(from + j * gap) : 0;
            }
            from += WARPS * pitch;
            keep_running(from);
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
