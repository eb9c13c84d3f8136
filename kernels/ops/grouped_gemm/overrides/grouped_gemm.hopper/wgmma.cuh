// How wgmma is told of its operands and its sums.
#pragma once

#include "config.cuh"

// One thread's share of a tile.
using Sums = float[MOST_ROWS * TILE_COLUMNS / (TEAMS * TEAM_THREADS)];

// Where a panel is and how it is laid out, less the bits that are the same for all.
template <bool DEEP> __device__ inline unsigned describe(unsigned panel)
{
    constexpr unsigned NEXT_PANEL = DEEP ? 1 : PANEL_BYTES / 16;

    return panel / 16 % (1 << 14) | NEXT_PANEL << 16;
}

// From the terms of one wgmma to those of the next, in a description's units.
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
