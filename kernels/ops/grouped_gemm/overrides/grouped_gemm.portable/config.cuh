// The planner's definitions, and the types that the kernel's parts share.
//
//   DTYPE, OUT_DTYPE, ACCUMULATE
//   DIVISION          one of terms.h's BY_ values
//   SCALING           one of terms.h's, and UNSCALED unless DTYPE is e4m3
//   A_DEEP, B_DEEP    whether the operand's neighbours in memory lie along the depth
//   ALIGNED           whether both operands can be copied a chunk at a time
//   OVERHANG          whether, even so, one of them ends part of the way through a chunk
//   TILE_M, TILE_N    a block's part of the output, shared by WARPS_M x WARPS_N warps
//   STAGES            the steps that shared memory holds
//   RESIDENT          the blocks that a multiprocessor should hold
#pragma once

#include <ovd_override.h>

#include "groups.cuh"
#include "steps.h"

using i64 = long long;

constexpr int WARPS = WARPS_M * WARPS_N, THREADS = 32 * WARPS;
constexpr int LINE_BYTES = 2 * STEP;
constexpr int SWEEP = THREADS / 8; // the lines in which each thread has one chunk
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
static_assert(TILE_M % STEP == 0 && TILE_N % STEP == 0 && STAGES >= 2);

// "Wide" is along the rows of a or the columns of b, and "deep" is along k. In elements.
struct Operand {
    const Element *data;
    i64 group, wide, deep;
    i64 span; // from its first element to the end of its last
};

struct Output {
    void *data;
    i64 group, row, column;
};

// A copy must start on a chunk's boundary, and a group need not. So a tile may start up to seven
// rows or terms early, and skip those.
constexpr bool ROWS_START_EARLY = DIVISION == BY_ROWS && ALIGNED && !A_DEEP;
constexpr bool TERMS_START_EARLY =
    DIVISION == BY_DEPTH && SCALING != BLOCK_SCALED && ALIGNED && (A_DEEP || B_DEEP);

struct Tile {
    int group;
    int row, skipped_rows, rows;
    int column, columns;
    int first_term, skipped_terms, terms;
};

// Each part of the kernel takes one of these for each tile. It hides that the answer is always the
// same, or the compiler would hold every part's addresses in registers throughout, and spill.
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

// Keeps one running address, where the compiler would work out each of its values ahead, and spill.
template <typename T> __device__ inline void keep_running(T *&address)
{
    asm volatile("" : "+l"(address));
    __builtin_assume(__isGlobal(address));
}

__device__ inline unsigned next_stage(unsigned stage)
{
    return stage == LAST_STAGE ? 0 : stage + STAGE_BYTES;
}

// Where a chunk lies in a stage. Each line's chunks are permuted, so that the same chunk of eight
// lines covers all banks.
__device__ inline unsigned chunk_offset(unsigned line, unsigned chunk)
{
    return line * LINE_BYTES + (chunk ^ line % 8) * 16;
}
