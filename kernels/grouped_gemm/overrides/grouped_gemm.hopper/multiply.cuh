// One step of a team's product, on the tensor cores.
//
// wgmma's M is fixed at 64, while its N is any multiple of 8. So a team computes the transpose of
// its part of the tile, with b's columns as M and a's rows as N, and a short tile costs only the
// rows that it has.
#pragma once

#include "config.cuh"

// Of each 8 rows, a thread has four: two neighbouring rows in each of two columns, 8 apart.
using Sums = float[MOST_ROWS / 2];

// Where a panel is and how it is laid out, less the bits that are the same for all.
template <bool DEEP> __device__ inline unsigned describe(unsigned panel)
{
    constexpr unsigned NEXT_PANEL = DEEP ? 1 : PANEL_BYTES / 16;

    return panel / 16 % (1 << 14) | NEXT_PANEL << 16;
}

// From 16 terms to the next, in a description's units.
template <bool DEEP> constexpr int SLICE = DEEP ? 2 : LINE_BYTES;

// The rest of a description: 8 lines make a block, and lines are swizzled over 128 bytes.
constexpr unsigned LAYOUT_BITS = 8 * LINE_BYTES / 16 | 1u << 30;

#define SUMS_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define SUMS_32 SUMS_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define SUMS_48 SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define SUMS_64 SUMS_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define SUMS_80 SUMS_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define SUMS_96 SUMS_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define SUMS_112 SUMS_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define SUMS_128 SUMS_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define SUMS_144 SUMS_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define SUMS_160 SUMS_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define SUMS_176 SUMS_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define SUMS_192 SUMS_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define SUMS_208 SUMS_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define SUMS_224 SUMS_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define SUMS_240 SUMS_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define SUMS_256 SUMS_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define BIND_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define BIND_16(i) BIND_4(i), BIND_4(i + 4), BIND_4(i + 8), BIND_4(i + 12)
#define BIND_64(i) BIND_16(i), BIND_16(i + 16), BIND_16(i + 32), BIND_16(i + 48)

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
    " {" SUMS_##rows "}, b, a, " adds ", 1, 1, %134, %135;\n"

#define STEP_OF(rows)                                                                             \
    if constexpr (ROWS == rows)                                                                   \
        asm volatile("{ .reg .pred adds; .reg .b32 low; .reg .b64 a, b;\n"                        \
                     "setp.ne.u32 adds, %130, 0; wgmma.fence.sync.aligned;\n"                     \
                     WGMMA(rows, 0, "adds") WGMMA(rows, 1, "1")                                   \
                     WGMMA(rows, 2, "1") WGMMA(rows, 3, "1")                                      \
                     "wgmma.commit_group.sync.aligned; }"                                         \
                     : BIND_64(0), BIND_64(64)                                                    \
                     : "r"(b), "r"(a), "r"(step), "n"(SLICE<B_DEEP>), "n"(SLICE<A_DEEP>),         \
                       "n"(LAYOUT_BITS), "n"(int(!B_DEEP)), "n"(int(!A_DEEP))                     \
                     : "memory");

#define EACH_HEIGHT(X)                                                                            \
    X(16) X(32) X(48) X(64) X(80) X(96) X(112) X(128)                                             \
    X(144) X(160) X(176) X(192) X(208) X(224) X(240) X(256)
// clang-format on

// Picks the least height that holds the rows, from those above ROWS - SPAN and up to ROWS.
template <int ROWS = MOST_ROWS, int SPAN = MOST_ROWS>
__device__ inline void start_step(Sums &sums, unsigned a, unsigned b, int rows, int step)
{
    if constexpr (SPAN == HEIGHT_STEP) {
        EACH_HEIGHT(STEP_OF)
    } else if (rows > ROWS - SPAN / 2) {
        start_step<ROWS, SPAN / 2>(sums, a, b, rows, step);
    } else {
        start_step<ROWS - SPAN / 2, SPAN / 2>(sums, a, b, rows, step);
    }
}

// Starts a step. The first one of a tile overwrites the sums.
__device__ inline void multiply(Sums &sums, unsigned a, unsigned b, int rows, int step)
{
    start_step(sums, describe<A_DEEP>(a), describe<B_DEEP>(b), rows, step);
}

// Until all steps but the last have finished.
__device__ inline void await_earlier_steps()
{
    asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

__device__ inline void await_sums(Sums &sums)
{
    asm volatile("wgmma.wait_group.sync.aligned 0;" : BIND_64(0), BIND_64(64)::"memory");
}
