// The GPU kernels that fill, digest and compare a checked run's tensors.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "kernels/contract/portable.h"

// check_kernels.h needs ovd_load and ovd_store, which ovd_half.h defines only for C. Only outputs
// are loaded, and no output is e4m3.

__device__ inline float ovd_load(int dtype, const void *data, long long index)
{
    return dtype == OVD_F32   ? static_cast<const float *>(data)[index]
           : dtype == OVD_F16 ? float(static_cast<const __half *>(data)[index])
                              : float(static_cast<const __nv_bfloat16 *>(data)[index]);
}

__device__ inline void ovd_store(int dtype, void *data, long long index, float value)
{
    if (dtype == OVD_F32)
        static_cast<float *>(data)[index] = value;
    else if (dtype == OVD_F16)
        static_cast<__half *>(data)[index] = value;
    else if (dtype == OVD_E4M3)
        static_cast<__nv_fp8_storage_t *>(data)[index] =
            __nv_cvt_float_to_fp8(value, __NV_NOSAT, __NV_E4M3);
    else
        static_cast<__nv_bfloat16 *>(data)[index] = value;
}

#include "daemon/roles/backend/check_kernels.h"

// A warp takes one piece of a row at a time.
extern "C" __global__ void fill(const __grid_constant__ fill_pattern pattern, void *data)
{
    constexpr long long PIECE = 1024;
    long long last = pattern.layout.rank - 1, columns = pattern.layout.size[last];
    long long stride = pattern.layout.stride[last];
    long long pieces = (columns + PIECE - 1) / PIECE, warps = gridDim.x * blockDim.x / 32;

    for (long long i = (blockIdx.x * blockDim.x + threadIdx.x) / 32; i < pattern.rows * pieces;
         i += warps) {
        long long start = ovd_offset(&pattern.layout, last, i / pieces);
        long long first = i % pieces * PIECE, end = min(columns, first + PIECE);

        if (offset_range_has(pattern.skipped, start + first * stride) &&
            offset_range_has(pattern.skipped, start + (end - 1) * stride))
            continue;

        fill_row row = fill_row_of(&pattern, i / pieces);
        for (long long at = first + threadIdx.x % 32; at < end; at += 32) {
            if (!offset_range_has(pattern.skipped, start + at * stride))
                ovd_store(pattern.dtype, data, start + at * stride, fill_value(&pattern, &row, at));
        }
    }
}

// A block takes one chunk of one region. The digests start as zeros.
extern "C" __global__ void digest(const __grid_constant__ regions regions, digests *digests)
{
    const region *region = &regions.each[blockIdx.y];
    uint64_t end = digest_chunk_start(region, blockIdx.x + 1);
    unsigned long long sum = 0;

#pragma unroll 4
    for (uint64_t i = digest_chunk_start(region, blockIdx.x) + threadIdx.x; i < end;
         i += blockDim.x)
        sum += digest_term(region, i);
    for (int distance = 16; distance; distance /= 2)
        sum += __shfl_xor_sync(~0u, sum, distance);
    if (sum && threadIdx.x % 32 == 0)
        atomicAdd(reinterpret_cast<unsigned long long *>(&digests->of[blockIdx.y][blockIdx.x]),
                  sum);
}

extern "C" __global__ void compare(const __grid_constant__ comparison comparison, int *differs)
{
    long long tiles = compare_tiles_per_row(&comparison);

    for (long long i = comparison.first_row * tiles + blockIdx.x * blockDim.x + threadIdx.x;
         i < comparison.end_row * tiles; i += gridDim.x * blockDim.x) {
        if (compare_tile_differs(&comparison, i / tiles, i % tiles))
            *differs = comparison.flags[i / tiles] = 1;
    }
}
