// Two ways to copy one step of one operand into shared memory.
//
// An operand's part of a stage is WIDTH lines. If it is DEEP, a line is one row's terms. If not, a
// line is one term of 64 rows, and each 64 lines make a panel. Terms outside the tile's own become
// zeros. Rows outside it may hold anything, since nothing that is stored depends on them.
#pragma once

#include "config.cuh"

// The part of an operand that a tile needs.
struct Strip {
    const unsigned short *corner;
    int width;
};

// Copies `bytes` of the 16, and fills the rest with zeros.
__device__ inline void copy_chunk(const Operand &operand, unsigned to, const unsigned short *from,
                                  int bytes, bool wanted)
{
    // compute-sanitizer counts a cp.async of any bytes as a read of all 16.
    if (OVERHANG && from == operand.data + (operand.span & -CHUNK) && bytes && wanted) {
#pragma unroll 1
        for (int at = 0; at < 16; at += 2) {
            unsigned short value = at < bytes ? __ldg(from + at / 2) : 0;
            asm volatile("st.shared.b16 [%0], %1;" ::"r"(to + at), "h"(value) : "memory");
        }
        return;
    }
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0;\n"
                 "@p cp.async.cg.shared.global [%0], [%1], 16, %2; }" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(int(wanted))
                 : "memory");
}

// With cp.async, for an aligned operand. Eight threads take a line, so the block takes a sweep of
// lines at a time.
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
        unsigned to = stage + chunk_offset(line, chunk);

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
    static constexpr int SWEEP = THREADS / 8, COUNT = WIDTH / SWEEP;
    static constexpr int PANELS = DEEP ? 1 : WIDTH / STEP;
    static_assert(SWEEP % 8 == 0 && STEP % SWEEP == 0);

    const unsigned short *from;
    int width_left;

    __device__ static i64 pitch(const Operand &operand)
    {
        return DEEP ? operand.wide : operand.deep;
    }

    __device__ static int bytes_in(int elements)
    {
        return 2 * min(max(elements, 0), CHUNK);
    }
};

// Through registers, for any strides. A warp takes a line at a time, two elements to a lane.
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
        const unsigned short *from = strip.corner + line * pitch + along * gap;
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
            asm volatile("st.shared.v2.b16 [%0], {%1, %2};" ::"r"(to), "h"(values[i][0]),
                         "h"(values[i][1])
                         : "memory");
        }
    }
}
