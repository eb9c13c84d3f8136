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

constexpr long long PIECE = WARP_PIECE_COLUMNS;

// A warp takes one piece of a row at a time.
extern "C" __global__ void fill(const __grid_constant__ fill_pattern pattern, void *data)
{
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

// Compares the tile that starts at column `first` of the row at offset `start`, with a whole warp.
// Every lane gets the tile's kinds of difference, and the same counts.
__device__ inline int compare_tile(const comparison &comparison, long long start, long long first,
                                   long long columns, long long stride, differences &found)
{
    constexpr int EACH = COMPARE_TILE_COLUMNS / 32;
    long long window = compare_window(first, columns), own = window + threadIdx.x % 32;
    float got[EACH], expected[EACH], peak = 0;
    bool differs = false;

#pragma unroll
    for (int i = 0; i < EACH; i++) {
        long long at = start + (own + 32 * i) * stride;
        bool inside = own + 32 * i < columns && offset_range_has(comparison.part, at);

        expected[i] = inside ? ovd_load(comparison.dtype, comparison.expected, at) : 0;
        got[i] = inside ? ovd_load(comparison.dtype, comparison.got, at) : 0;
    }
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        differs |= got[i] != expected[i];
        peak = fmaxf(peak, compare_size(expected[i]));
    }
    if (!__any_sync(~0u, differs))
        return 0;
    for (int distance = 16; distance; distance /= 2)
        peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, distance));

    int flips = 0;
    bool far = false;
#pragma unroll
    for (int i = 0; i < EACH; i++) {
        long long column = own + 32 * i;
        int kind = column < first ? 0 : compare_element(&comparison, got[i], expected[i], peak);
        bool flipped = kind == COMPARE_FLIPPED;

        far |= __any_sync(~0u, kind == COMPARE_FAR);
        flips += __popc(__ballot_sync(~0u, flipped));
        found.first_column_flips += __any_sync(~0u, flipped && column == 0) != 0;
        found.last_column_flips += __any_sync(~0u, flipped && column == columns - 1) != 0;
    }
    far |= flips > comparison.most_flips;
    found.far_tiles += far;
    found.flips += flips;
    return (far ? COMPARE_FAR : 0) | (flips ? COMPARE_FLIPPED : 0);
}

// A warp takes one piece of a row at a time. The totals start as zeros.
extern "C" __global__ void compare(const __grid_constant__ comparison comparison,
                                   differences *totals)
{
    long long last = comparison.layout.rank - 1, columns = comparison.layout.size[last];
    long long stride = comparison.layout.stride[last];
    long long pieces = (columns + PIECE - 1) / PIECE, warps = gridDim.x * blockDim.x / 32;
    bool leads = threadIdx.x % 32 == 0;
    differences found = {};

    for (long long i = comparison.first_row * pieces + (blockIdx.x * blockDim.x + threadIdx.x) / 32;
         i < comparison.end_row * pieces; i += warps) {
        long long row = i / pieces, start = ovd_offset(&comparison.layout, last, row);
        long long first = i % pieces * PIECE, end = min(columns, first + PIECE);
        unsigned kinds = 0;

        for (; first < end; first += COMPARE_TILE_COLUMNS)
            kinds |= compare_tile(comparison, start, first, columns, stride, found);

        // Several warps share a row, and there is no atomic operation on one byte.
        uintptr_t flag = reinterpret_cast<uintptr_t>(comparison.flags + row);
        if (kinds && leads)
            atomicOr(reinterpret_cast<unsigned *>(flag - flag % 4), kinds << flag % 4 * 8);
    }
    if (leads && (found.far_tiles || found.flips)) {
        atomicAdd(&totals->far_tiles, found.far_tiles);
        atomicAdd(&totals->flips, found.flips);
        atomicAdd(&totals->first_column_flips, found.first_column_flips);
        atomicAdd(&totals->last_column_flips, found.last_column_flips);
    }
}
