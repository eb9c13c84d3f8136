// Constants and types for the whole kernel. The planner defines:
//
//   DTYPE, OUT_DTYPE, ACCUMULATE
//   GROUPING               what the groups divide: see constants.h
//   SCALING                see constants.h; UNSCALED unless DTYPE is e4m3
//   A_K_MAJOR, B_K_MAJOR   whether the operand is contiguous along k
//   ALIGNED                whether both operands can be copied in whole chunks
//   PARTIAL_CHUNK          whether, even so, one of them ends in the middle of a chunk
//   TILE_M, TILE_N         a block's tile of the output, shared by WARPS_M x WARPS_N warps
//   STAGES                 the pipeline's stages, each of which holds one step of TILE_K
//   RESIDENT               the blocks that should be resident on an SM
#pragma once

#include <ovd_override.h>

#include "groups.cuh"
#include "tiles.h"

using i64 = long long;

constexpr int WARPS = WARPS_M * WARPS_N, THREADS = 32 * WARPS;
constexpr int LINE_BYTES = 2 * TILE_K;
constexpr int LINES_PER_PASS = THREADS / 8; // a pass copies one chunk for each thread
constexpr int A_BYTES = TILE_M * LINE_BYTES, STAGE_BYTES = (TILE_M + TILE_N) * LINE_BYTES;
constexpr unsigned LAST_STAGE = (STAGES - 1) * STAGE_BYTES;

#if SCALING == UNSCALED
using Element = unsigned short;
#else
using Element = unsigned char;
#endif
constexpr bool FP8 = sizeof(Element) == 1;

static_assert(FP8 ? DTYPE == OVD_E4M3 : DTYPE == OVD_F16 || DTYPE == OVD_BF16);
static_assert(OUT_DTYPE == OVD_F32 || (OUT_DTYPE == (FP8 ? OVD_BF16 : DTYPE) && !ACCUMULATE));
static_assert(TILE_M % TILE_K == 0 && TILE_N % TILE_K == 0 && STAGES >= 2);

// Strides are in elements. mn_stride is between the rows of a, or the columns of b.
struct Operand {
    const Element *data;
    i64 group, mn_stride, k_stride;
    i64 span; // from its first element to the end of its last
};

struct Output {
    void *data;
    i64 group, row, column;
};

// cp.async must start on a chunk's boundary, and a group need not. So a tile may start up to seven
// elements early along m or k, and skip those.
constexpr bool ROWS_START_EARLY = GROUPING == GROUPED_M && ALIGNED && !A_K_MAJOR;
constexpr bool K_STARTS_EARLY =
    GROUPING == GROUPED_K && SCALING != BLOCK_SCALED && ALIGNED && (A_K_MAJOR || B_K_MAJOR);

struct Tile {
    int group;
    int row, skipped_rows, rows;
    int column, columns;
    int k_start, skipped_k, k_count;
};

// The thread's index. Each phase of the kernel reads it again for each tile, through volatile asm.
// If the compiler knew it to be constant, it would keep every phase's addresses in registers
// throughout, and spill.
struct Thread {
    unsigned id;

    __device__ Thread()
    {
        asm volatile("mov.u32 %0, %%tid.x;" : "=r"(id));
        __builtin_assume(id < THREADS);
    }

    __device__ int lane() const
    {
        return id % 32;
    }

    __device__ int warp() const
    {
        return id / 32;
    }
};

// Forces one pointer that is incremented. The compiler would compute all its values ahead, and
// spill.
template <typename T> __device__ inline void pin_pointer(T *&address)
{
    asm volatile("" : "+l"(address));
    __builtin_assume(__isGlobal(address));
}

__device__ inline unsigned next_stage(unsigned stage)
{
    return stage == LAST_STAGE ? 0 : stage + STAGE_BYTES;
}

// A chunk's byte offset in a stage. Each line's chunks are swizzled, so that the same chunk of
// eight lines covers all banks.
__device__ inline unsigned chunk_offset(unsigned line, unsigned chunk)
{
    return line * LINE_BYTES + (chunk ^ line % 8) * 16;
}
