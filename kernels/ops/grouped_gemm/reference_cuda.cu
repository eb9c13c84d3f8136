// grouped_gemm for any sizes, strides and alignment, with no tensor cores. Blocks take the tiles of
// all pieces in turn, and each thread sums 4 x 8 outputs.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <type_traits>

#include "kernels/ops/grouped_gemm/pieces.h"

namespace
{

using i64 = long long;

constexpr int SIDE = 16; // the block is SIDE x SIDE threads, and a step is SIDE deep
constexpr int ROWS = 4 * SIDE, COLUMNS = 8 * SIDE;
static_assert(SIDE * SIDE == GEMM_CUDA_THREADS);

template <typename T> constexpr bool SCALED = std::is_same_v<T, __nv_fp8_e4m3>;

// Sums move from fp32 to fp64 after this many terms, so that their error does not grow with the
// depth. They are scaled as they move.
template <typename T> constexpr int RUN = SCALED<T> ? GEMM_SCALE_BLOCK : 32 * SIDE;

// An operand's tile for one step, in shared memory: WIDTH rows of a, or columns of b. The padding
// spreads the stores over the banks.
template <int WIDTH> struct alignas(16) SharedTile {
    float at[SIDE][WIDTH + 4];
};

// Loads a thread's share of each SharedTile through registers, so that the next loads are in flight
// while a step is summed. Adjacent threads read along the dimension with the smaller stride.
template <typename T, int WIDTH> struct TileLoader {
    const T *next;
    i64 width_stride, k_stride;
    int across, down, width;
    T prefetched[WIDTH / SIDE];

    __device__ TileLoader(const T *corner, i64 wide, i64 k_step, i64 left)
        : width_stride(wide), k_stride(k_step), width(min(left, i64(WIDTH)))
    {
        across = k_step < wide ? threadIdx.x / SIDE : threadIdx.x % SIDE;
        down = k_step < wide ? threadIdx.x % SIDE : threadIdx.x / SIDE;
        next = corner + across * wide + down * k_step;
    }

    __device__ void fetch(i64 depth_left)
    {
        for (int i = 0; i < WIDTH / SIDE; i++) {
            bool inside = down < depth_left && across + i * SIDE < width;
            prefetched[i] = inside ? next[i * SIDE * width_stride] : T(0.0f);
        }
        next += SIDE * k_stride;
    }

    __device__ void store_to(SharedTile<WIDTH> &tile) const
    {
        for (int i = 0; i < WIDTH / SIDE; i++)
            tile.at[down][across + i * SIDE] = float(prefetched[i]);
    }
};

__shared__ SharedTile<ROWS> a_tile;
__shared__ SharedTile<COLUMNS> b_tile;

__device__ int own_row(int i)
{
    return threadIdx.x / SIDE * 4 + i;
}

// Two runs of four, so that a warp reads shared memory with no gaps.
__device__ int own_column(int j)
{
    return j / 4 * 4 * SIDE + threadIdx.x % SIDE * 4 + j % 4;
}

__device__ void add_step(float (&sums)[4][8])
{
#pragma unroll
    for (int k = 0; k < SIDE; k++) {
        for (int i = 0; i < 4; i++) {
            for (int j = 0; j < 8; j++)
                sums[i][j] += a_tile.at[k][own_row(i)] * b_tile.at[k][own_column(j)];
        }
    }
}

struct Tensors {
    const void *a, *b;
    void *out;
    bool out_f32, accumulate;
    offset_range part; // tiles that lie wholly outside this part of out are skipped
    const float *scale_a, *scale_b;
};

template <typename T> __device__ void store(const Tensors &tensors, i64 at, double sum)
{
    using Narrow = std::conditional_t<SCALED<T>, __nv_bfloat16, T>;
    float *wide = static_cast<float *>(tensors.out);

    if (tensors.out_f32)
        wide[at] = float(tensors.accumulate ? wide[at] + sum : sum);
    else
        static_cast<Narrow *>(tensors.out)[at] = Narrow(float(sum));
}

// Rows and columns past the piece's end use the scales of its last one. They are never stored.
__device__ double scale_of(const gemm &gemm, const Tensors &tensors, const gemm_piece &piece,
                           i64 row, i64 column, i64 depth)
{
    i64 a = gemm_scale_a_at(&gemm, piece.group, min(row, piece.rows.end - 1), depth);
    i64 b = gemm_scale_b_at(&gemm, piece.group, depth, min(column, piece.columns.end - 1));

    return double(tensors.scale_a[a]) * tensors.scale_b[b];
}

template <typename T>
__device__ void do_tile(const gemm &gemm, const Tensors &tensors, const gemm_piece &piece, i64 row,
                        i64 column)
{
    i64 first = piece.depth.first, left = gemm_length(piece.depth);
    TileLoader<T, ROWS> a(static_cast<const T *>(tensors.a) +
                              gemm_at(gemm.a, piece.group, row, first),
                          gemm.a.row, gemm.a.column, piece.rows.end - row);
    TileLoader<T, COLUMNS> b(static_cast<const T *>(tensors.b) +
                                 gemm_at(gemm.b, piece.group, first, column),
                             gemm.b.column, gemm.b.row, piece.columns.end - column);
    double totals[4][8] = {};

    a.fetch(left);
    b.fetch(left);
    for (i64 depth = first; left > 0; depth += RUN<T>) {
        float sums[4][8] = {};
#pragma unroll 1
        for (int done = 0; done < RUN<T> && left > 0; done += SIDE) {
            __syncthreads();
            a.store_to(a_tile);
            b.store_to(b_tile);
            __syncthreads();
            left -= SIDE;
            a.fetch(left);
            b.fetch(left);
            add_step(sums);
        }
#pragma unroll
        for (int i = 0; i < 4 * 8; i++) {
            double sum = sums[i / 8][i % 8];
            if constexpr (SCALED<T>)
                sum *= scale_of(gemm, tensors, piece, row + own_row(i / 8),
                                column + own_column(i % 8), depth);
            totals[i / 8][i % 8] += sum;
        }
    }
#pragma unroll
    for (int i = 0; i < 4 * 8; i++) {
        i64 r = row + own_row(i / 8), c = column + own_column(i % 8);
        if (r < piece.rows.end && c < piece.columns.end)
            store<T>(tensors, gemm_at(gemm.out, piece.group, r, c), totals[i / 8][i % 8]);
    }
}

template <typename T>
__device__ void do_pieces(const gemm &gemm, const Tensors &tensors, const int *bounds)
{
    i64 cursor = 0, tile = blockIdx.x; // counted from the current piece's first tile

    for (i64 index = 0; index < gemm_piece_count(&gemm); index++) {
        gemm_piece piece = gemm_next_piece(&gemm, bounds, index, &cursor);
        i64 across = (gemm_length(piece.columns) + COLUMNS - 1) / COLUMNS;
        i64 tiles = (gemm_length(piece.rows) + ROWS - 1) / ROWS * across;

        if (tensors.accumulate && gemm_length(piece.depth) == 0)
            continue;
        for (; tile < tiles; tile += gridDim.x) {
            i64 row = piece.rows.first + tile / across * ROWS;
            i64 column = piece.columns.first + tile % across * COLUMNS;
            gemm_piece whole = {piece.group, {row, row + ROWS}, {column, column + COLUMNS}};

            if (gemm_piece_meets(&gemm, &whole, tensors.part))
                do_tile<T>(gemm, tensors, piece, row, column);
        }
        tile -= tiles;
    }
}

} // namespace

extern "C" __global__ void __launch_bounds__(GEMM_CUDA_THREADS)
    grouped_gemm(const void *a, ovd_layout a_layout, const void *b, ovd_layout b_layout, void *out,
                 ovd_layout out_layout, const int *bounds, ovd_layout bounds_layout, i64 form,
                 i64 dtype, i64 out_dtype, i64 accumulate, i64 first, i64 end)
{
    gemm gemm = gemm_from_layouts(int(form), &a_layout, &b_layout, &out_layout, &bounds_layout);
    Tensors tensors = {a, b, out, out_dtype == OVD_F32, accumulate != 0, {first, end}};

    if (dtype == OVD_F32)
        do_pieces<float>(gemm, tensors, bounds);
    else if (dtype == OVD_F16)
        do_pieces<__half>(gemm, tensors, bounds);
    else
        do_pieces<__nv_bfloat16>(gemm, tensors, bounds);
}

// FP8 has a separate kernel, so that the other dtypes do not pay for the registers of scales.
extern "C" __global__ void __launch_bounds__(GEMM_CUDA_THREADS)
    grouped_gemm_scaled(const void *a, ovd_layout a_layout, const void *b, ovd_layout b_layout,
                        void *out, ovd_layout out_layout, const int *bounds,
                        ovd_layout bounds_layout, i64 form, i64, i64 out_dtype, i64 accumulate,
                        i64 first, i64 end, const float *scale_a, ovd_layout scale_a_layout,
                        const float *scale_b, ovd_layout scale_b_layout)
{
    gemm gemm = gemm_from_layouts(int(form), &a_layout, &b_layout, &out_layout, &bounds_layout);
    Tensors tensors = {a,       b,      out, out_dtype == OVD_F32, accumulate != 0, {first, end},
                       scale_a, scale_b};

    gemm_set_scales(&gemm, &a_layout, &scale_a_layout, &scale_b_layout);
    do_pieces<__nv_fp8_e4m3>(gemm, tensors, bounds);
}
