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

// Reads `bytes` of the 16, and fills the rest with zeros.
__device__ inline void copy_chunk(unsigned to, const void *from, int bytes, bool wanted)
{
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
                copy_chunk(to + down * LINE_BYTES, from, bytes_in(terms - chunk * CHUNK),
                           down < width_left);
            else
                copy_chunk(to + (down + along) * LINE_BYTES, from + along,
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
    constexpr int BATCH =
        ALIGNED ? 2 : 8; // lines in flight; an aligned kernel has few registers left
    static_assert(WIDTH % (BATCH * WARPS) == 0);
    Thread thread;
    int lane = thread.lane();

#pragma unroll 1
    for (unsigned first = thread.warp(); first < WIDTH; first += BATCH * WARPS) {
        unsigned short values[BATCH][2];
#pragma unroll
        for (int i = 0; i < 2 * BATCH; i++) {
            unsigned line = first + i / 2 * WARPS;
            int along = 2 * lane + i % 2;
            int row = DEEP ? line : line / STEP * STEP + along, term = DEEP ? along : line % STEP;
            bool inside = row < strip.width && term >= skipped_terms && term < terms;
            values[i / 2][i % 2] =
                inside ? __ldg(strip.corner + row * operand.wide + term * operand.deep) : 0;
        }
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            unsigned to = stage + chunk_offset(first + i * WARPS, lane / 4) + lane % 4 * 4;
            asm volatile("st.shared.v2.b16 [%0], {%1, %2};" ::"r"(to), "h"(values[i][0]),
                         "h"(values[i][1])
                         : "memory");
        }
    }
}
