// prenorm_gemm for any sizes, strides and alignment, with every sum in a fixed order.
//
// A block takes one part along K of one tile, and its threads share out the terms. When a tile has
// several parts, their sums go to the workspace and a second launch adds them up.
#include <cuda_bf16.h>

#include "kernels/ops/prenorm_gemm/reference_sizes.h"
#include "ovd_override.h"

namespace
{

using i64 = long long;

constexpr int THREADS = PRENORM_THREADS, ROWS = PRENORM_ROWS, COLUMNS = PRENORM_COLUMNS;
constexpr int SUMS = PRENORM_SUMS, WIDTH = SUMS / ROWS;

// A block sums this many terms in fp32, which is few for each thread, and then goes on in fp64.
constexpr i64 STRETCH = 64 * THREADS;

template <typename Element> struct Tensor {
    Element *data;
    const ovd_layout &layout;

    __device__ i64 rows() const
    {
        return layout.size[0];
    }

    __device__ Element &at(i64 row, i64 column) const
    {
        return data[row * layout.stride[0] + column * layout.stride[1]];
    }

    __device__ float load_or_zero(i64 row, i64 column) const
    {
        return row < rows() ? float(at(row, column)) : 0;
    }
};

struct Tile {
    i64 row, column;

    __device__ Tile(i64 index, i64 across)
        : row(index / across * ROWS), column(index % across * COLUMNS)
    {
    }
};

// The numbers of the tiles that cover some rows.
struct TileRange {
    i64 first, end;

    __device__ TileRange(i64 first_row, i64 end_row, i64 across)
        : first(first_row / ROWS * across), end((end_row + ROWS - 1) / ROWS * across)
    {
    }
};

// Thread i, if it is below SUMS, gets the block's total of sum i.
__device__ double block_totals(const float (&sums)[SUMS])
{
    __shared__ float warps[THREADS / 32][SUMS];
    double total = 0;

#pragma unroll
    for (int i = 0; i < SUMS; i++) {
        float sum = sums[i];
        for (int distance = 16; distance; distance /= 2)
            sum += __shfl_xor_sync(~0u, sum, distance);
        if (threadIdx.x % 32 == 0)
            warps[threadIdx.x / 32][i] = sum;
    }
    __syncthreads();
    for (int warp = 0; threadIdx.x < SUMS && warp < THREADS / 32; warp++)
        total += warps[warp][threadIdx.x];
    __syncthreads();
    return total;
}

__device__ double sum_stretch(const Tensor<const __nv_bfloat16> &a, const Tensor<const float> &b,
                              Tile tile, i64 first, i64 end)
{
    float sums[SUMS] = {};

    for (i64 term = first + threadIdx.x; term < end; term += THREADS) {
        float factors[COLUMNS];
#pragma unroll
        for (int j = 0; j < COLUMNS; j++)
            factors[j] = b.load_or_zero(tile.column + j, term);
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
            float value = a.load_or_zero(tile.row + i, term);
#pragma unroll
            for (int j = 0; j < WIDTH; j++)
                sums[i * WIDTH + j] =
                    fmaf(value, j < COLUMNS ? factors[j] : value, sums[i * WIDTH + j]);
        }
    }
    return block_totals(sums);
}

// Thread i stores the tile's sum i.
__device__ void store(const Tensor<float> &out, const Tensor<float> &sqr_sum, Tile tile, double sum)
{
    i64 row = tile.row + threadIdx.x / WIDTH, j = threadIdx.x % WIDTH;

    if (row >= out.rows())
        return;
    if (j == COLUMNS && tile.column == 0)
        sqr_sum.at(row, 0) = float(sum);
    if (j < COLUMNS && tile.column + j < out.layout.size[1])
        out.at(row, tile.column + j) = float(sum);
}

} // namespace

#define OPERAND(type, name) type *name, const __grid_constant__ ovd_layout name##_layout
#define KERNEL(name)                                                                        \
    extern "C" __global__ void __launch_bounds__(THREADS)                                   \
        name(OPERAND(const __nv_bfloat16, a), OPERAND(const float, b), OPERAND(float, out), \
             OPERAND(float, sqr_sum), i64 first_row, i64 end_row, i64 across, i64 parts,    \
             i64 part_size, double *workspace)

KERNEL(prenorm_gemm_parts)
{
    TileRange tiles(first_row, end_row, across);

    for (i64 item = tiles.first * parts + blockIdx.x; item < tiles.end * parts; item += gridDim.x) {
        Tile tile(item / parts, across);
        i64 start = item % parts * part_size, end = min(start + part_size, a_layout.size[1]);
        double sum = 0;

        for (i64 first = start; first < end; first += STRETCH)
            sum +=
                sum_stretch({a, a_layout}, {b, b_layout}, tile, first, min(first + STRETCH, end));
        if (threadIdx.x < SUMS && parts == 1)
            store({out, out_layout}, {sqr_sum, sqr_sum_layout}, tile, sum);
        else if (threadIdx.x < SUMS)
            workspace[item * SUMS + threadIdx.x] = sum;
    }
}

KERNEL(prenorm_gemm_totals)
{
    TileRange tiles(first_row, end_row, across);

    for (i64 index = tiles.first + blockIdx.x; index < tiles.end && threadIdx.x < SUMS;
         index += gridDim.x) {
        double sum = 0;

        for (i64 part = 0; part < parts; part++)
            sum += workspace[(index * parts + part) * SUMS + threadIdx.x];
        store({out, out_layout}, {sqr_sum, sqr_sum_layout}, Tile(index, across), sum);
    }
}
