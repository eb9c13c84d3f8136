// Each group's product on the tensor cores, for any strides. A block takes a 64 x 64 tile of out,
// and each of its four warps a quarter. The planner defines FORM, DTYPE, OUT_DTYPE and ACCUMULATE.
// It also defines A_K_MAJOR and B_K_MAJOR, which say whether that input is contiguous along k.
//
// Elements are copied one by one. Wider copies, with cp.async, are the first thing to try for
// speed.
#include "groups.h"
#include "number.cuh"

constexpr int THREADS = 128, TILE = 64, STEP = 32;
// Blocks on each SM. Without this bound, the compiler may spill registers to fit one more.
constexpr int BLOCKS = 3;
constexpr int THREAD_ELEMENTS = TILE * STEP / THREADS;

// One step along k of TILE lines, which are rows of a or columns of b. The padding avoids bank
// conflicts.
union SharedTile {
    unsigned short at[TILE][STEP + 2];
    unsigned pairs[TILE][STEP / 2 + 1];
};

// A thread's elements of a SharedTile, on their way from global memory. A warp's loads coalesce.
template <bool K_MAJOR> struct Fragment {
    static constexpr int LINE_GAP = K_MAJOR ? THREADS / STEP : 0;
    static constexpr int TERM_GAP = K_MAJOR ? 0 : THREADS / TILE;
    int line = K_MAJOR ? threadIdx.x / STEP : threadIdx.x % TILE;
    int term = K_MAJOR ? threadIdx.x % STEP : threadIdx.x / TILE;
    unsigned short held[THREAD_ELEMENTS];

    // What lies outside the group may be NaN, or not there at all, so zeros take its place.
    __device__ Fragment(const unsigned short *origin, long long line_stride, long long term_stride,
                        int lines, int terms)
    {
        const unsigned short *from = origin + line * line_stride + term * term_stride;
#pragma unroll
        for (int i = 0; i < THREAD_ELEMENTS; i++) {
            held[i] = line + i * LINE_GAP < lines && term + i * TERM_GAP < terms ? *from : 0;
            from += LINE_GAP * line_stride + TERM_GAP * term_stride;
        }
    }

    __device__ void put(SharedTile &tile) const
    {
#pragma unroll
        for (int i = 0; i < THREAD_ELEMENTS; i++)
            tile.at[line + i * LINE_GAP][term + i * TERM_GAP] = held[i];
    }
};

#if DTYPE == 2 // OVD_F16
#define MMA "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
#else
#define MMA "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
#endif

// A warp adds 16 terms to the 16 x 8 block at `row` and `column`. A lane holds two neighbouring
// columns of row lane / 4, and the same of the row 8 further down.
__device__ void mma(float (&sums)[4], const SharedTile &a, const SharedTile &b, int row, int column,
                    int term)
{
    int lane = threadIdx.x % 32, pair = term / 2 + lane % 4;
    const unsigned *upper = a.pairs[row + lane / 4], *lower = a.pairs[row + lane / 4 + 8];
    const unsigned *right = b.pairs[column + lane / 4];

    asm volatile(MMA " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(upper[pair]), "r"(lower[pair]), "r"(upper[pair + 4]), "r"(lower[pair + 4]),
                   "r"(right[pair]), "r"(right[pair + 4]));
}

struct Tensors {
    const unsigned short *a, *b;
    Number<OUT_DTYPE> *out;
    strides as, bs, outs;
};

// The tile whose first element is at `row` and `column`. It may be cut short by the group's end.
// Loops over `sums` are unrolled, as an array that is indexed at run time goes to local memory.
__device__ void do_tile(const Tensors &t, const product &p, long long row, long long column)
{
    __shared__ SharedTile a_tile, b_tile;
    int rows = clamp(p.row_end - row, 0, TILE), columns = clamp(p.column_end - column, 0, TILE);
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    int warp_row = warp / 2 * 32, warp_column = warp % 2 * 32;
    float sums[8][4] = {}; // 2 x 4 blocks of 16 x 8

    for (long long k = p.depth; k < p.depth_end; k += STEP) {
        int terms = clamp(p.depth_end - k, 0, STEP);
        Fragment<A_K_MAJOR> a(t.a + offset_of(t.as, p.group, row, k), t.as.row, t.as.column, rows,
                              terms);
        Fragment<B_K_MAJOR> b(t.b + offset_of(t.bs, p.group, k, column), t.bs.column, t.bs.row,
                              columns, terms);

        __syncthreads(); // every warp has finished with the last step
        a.put(a_tile);
        b.put(b_tile);
        __syncthreads(); // this step is all there
#pragma unroll
        for (int term = 0; term < STEP; term += 16) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                mma(sums[i], a_tile, b_tile, warp_row + i / 4 * 16, warp_column + i % 4 * 8, term);
        }
    }
#pragma unroll
    for (int i = 0; i < 8; i++) {
#pragma unroll
        for (int j = 0; j < 4; j++) {
            int r = warp_row + i / 4 * 16 + lane / 4 + j / 2 * 8;
            int c = warp_column + i % 4 * 8 + lane % 4 * 2 + j % 2;
            if (r < rows && c < columns) {
                Number<OUT_DTYPE> &out = t.out[offset_of(t.outs, p.group, row + r, column + c)];
                out.set(ACCUMULATE ? out.get() + sums[i][j] : sums[i][j]);
            }
        }
    }
}

// The arguments come in the order in which the planner passed them. Blocks take the tiles of all
// the groups in turn.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    grouped_gemm(const unsigned short *a, const unsigned short *b, Number<OUT_DTYPE> *out,
                 const int *bounds, ovd_layout a_layout, ovd_layout b_layout, ovd_layout out_layout,
                 long long groups, long long m, long long n, long long k)
{
    Tensors t = {a, b, out, strides_of(&a_layout), strides_of(&b_layout), strides_of(&out_layout)};
    sizes all = {groups, m, n, k};
    long long cursor = 0, tile = blockIdx.x; // counted from the first tile of the group in hand

    for (long long group = 0; group < product_count(FORM, all); group++) {
        product p = next_product(FORM, all, bounds, group, &cursor);
        long long across = (p.column_end - p.column + TILE - 1) / TILE;
        long long tiles = (p.row_end - p.row + TILE - 1) / TILE * across;

        if (ACCUMULATE && p.depth == p.depth_end)
            continue;
        for (; tile < tiles; tile += gridDim.x)
            do_tile(t, p, p.row + tile / across * TILE, p.column + tile % across * TILE);
        tile -= tiles;
    }
}
