// wgmma's shared memory descriptors, and the asm operands for its accumulators.
#pragma once

#include "config.cuh"

// One thread's part of a tile.
using Accumulators = float[MAX_TILE_M * TILE_N / (CONSUMERS * WARPGROUP_THREADS)];

// The low word of a subtile's matrix descriptor: its address and leading dimension byte offset.
template <bool K_MAJOR> __device__ inline unsigned make_descriptor(unsigned subtile)
{
    constexpr unsigned LEADING_OFFSET = K_MAJOR ? 1 : SUBTILE_BYTES / 16;

    return subtile / 16 % (1 << 14) | LEADING_OFFSET << 16;
}

// What to add to a descriptor to advance along k from one wgmma to the next.
template <bool K_MAJOR> constexpr int K_BLOCK_STRIDE = K_MAJOR ? 2 : LINE_BYTES;

// The high word of every descriptor: a stride of 8 lines, and the 128-byte swizzle.
constexpr unsigned LAYOUT_BITS = 8 * LINE_BYTES / 16 | 1u << 30;

#define ACC_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define ACC_32 ACC_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define ACC_48 ACC_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define ACC_64 ACC_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define ACC_80 ACC_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define ACC_96 ACC_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define ACC_112 ACC_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define ACC_128 ACC_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define ACC_144 ACC_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define ACC_160 ACC_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define ACC_176 ACC_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define ACC_192 ACC_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define ACC_208 ACC_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define ACC_224 ACC_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define ACC_240 ACC_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define ACC_256 ACC_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define BIND_4(i) "+f"(acc[i]), "+f"(acc[i + 1]), "+f"(acc[i + 2]), "+f"(acc[i + 3])
#define BIND_16(i) BIND_4(i), BIND_4(i + 4), BIND_4(i + 8), BIND_4(i + 12)
#define BIND_64(i) BIND_16(i), BIND_16(i + 16), BIND_16(i + 32), BIND_16(i + 48)
