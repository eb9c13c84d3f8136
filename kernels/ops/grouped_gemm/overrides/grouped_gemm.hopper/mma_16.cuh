// One step of a warpgroup's product in bf16 or f16, with wgmma.
//
// wgmma's M is fixed at 64, while its N is any multiple of 8. So a warpgroup computes the transpose
// of its part of the tile, with b's columns as M and a's rows as N, and a short tile costs only the
// rows that it has. For each 8 rows, a thread has four accumulators: two adjacent rows in each of
// two columns that are 8 apart.
#pragma once

#include "wgmma.cuh"

#if DTYPE == 2
#define TYPES ".f32.f16.f16"
#else
#define TYPES ".f32.bf16.bf16"
#endif
static_assert(OVD_F16 == 2);

// clang-format off
#define WGMMA(rows, slice, adds)                                                                  \
    "mad.lo.u32 low, " #slice ", %131, %128; mov.b64 b, {low, %133};\n"                           \
    "mad.lo.u32 low, " #slice ", %132, %129; mov.b64 a, {low, %133};\n"                           \
    "wgmma.mma_async.sync.aligned.m64n" #rows "k16" TYPES                                         \
    " {" ACC_##rows "}, b, a, " adds ", 1, 1, %134, %135;\n"

#define STEP_OF(rows)                                                                             \
    if constexpr (ROWS == rows)                                                                   \
        asm volatile("{ .reg .pred adds; .reg .b32 low; .reg .b64 a, b;\n"                        \
                     "setp.ne.u32 adds, %130, 0; wgmma.fence.sync.aligned;\n"                     \
                     WGMMA(rows, 0, "adds") WGMMA(rows, 1, "1")                                   \
                     WGMMA(rows, 2, "1") WGMMA(rows, 3, "1")                                      \
                     "wgmma.commit_group.sync.aligned; }"                                         \
                     : BIND_64(0), BIND_64(64)                                                    \
                     : "r"(b), "r"(a), "r"(step), "n"(K_BLOCK_STRIDE<B_K_MAJOR>),                 \
                       "n"(K_BLOCK_STRIDE<A_K_MAJOR>), "n"(LAYOUT_BITS),                          \
                       "n"(int(!B_K_MAJOR)), "n"(int(!A_K_MAJOR))                                 \
                     : "memory");

#define EACH_HEIGHT(X)                                                                            \
    X(16) X(32) X(48) X(64) X(80) X(96) X(112) X(128)                                             \
    X(144) X(160) X(176) X(192) X(208) X(224) X(240) X(256)
// clang-format on

// Finds by binary search the smallest wgmma that covers `rows`, in (ROWS - SPAN, ROWS].
template <int ROWS = MAX_TILE_M, int SPAN = MAX_TILE_M>
__device__ inline void start_step(Accumulators &acc, unsigned a, unsigned b, int rows, int step)
{
    if constexpr (SPAN == HEIGHT_STEP) {
        EACH_HEIGHT(STEP_OF)
    } else if (rows > ROWS - SPAN / 2) {
        start_step<ROWS, SPAN / 2>(acc, a, b, rows, step);
    } else {
        start_step<ROWS - SPAN / 2, SPAN / 2>(acc, a, b, rows, step);
    }
}

// Issues a step's wgmmas. A tile's first step overwrites the accumulators.
__device__ inline void multiply(Accumulators &acc, unsigned a, unsigned b, int rows, int step)
{
    start_step(acc, make_descriptor<A_K_MAJOR>(a), make_descriptor<B_K_MAJOR>(b), rows, step);
}

// Waits until every step but the last has finished.
__device__ inline void await_earlier_steps()
{
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

__device__ inline void await_accumulators(Accumulators &acc)
{
    asm volatile("wgmma.wait_group.sync.aligned 0;" : BIND_64(0), BIND_64(64)::"memory");
}
