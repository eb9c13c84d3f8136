// rms_norm_backward for any sizes, strides and alignment, with every sum in a fixed order.
//
// For dx, a block takes one part of one row and reads it twice. When a row has several parts, a
// first launch leaves each part's sum in the workspace. For dweight and dbias, a block takes some
// columns of one band of rows. When there are several bands, a last launch adds them up.
#include "kernels/ops/rms_norm_backward/tensor.cuh"

namespace
{

constexpr int PACK = BACKWARD_PACK, THREADS = BACKWARD_THREADS;

struct Inputs {
    Tensor dy, x, rstd, weight;
    float weight_offset;

    __device__ float scale(i64 row) const
    {
        return static_cast<float *>(rstd.data)[ovd_offset(&rstd.layout, rstd.layout.rank, row)];
    }

    // u = x * rstd.
    __device__ void load_u(i64 row, i64 first, float scale, Values &u) const
    {
        x.load(row, first, u);
        for (float &value : u)
            value *= scale;
    }

    // g = dy * (weight + weight_offset).
    __device__ void load_g(i64 row, i64 first, Values &g) const
    {
        dy.load(row, first, g);
        if (!weight.dtype)
            return;
        Values factors;
        weight.load(0, first, factors);
        for (int i = 0; i < PACK; i++)
            g[i] *= factors[i] + weight_offset;
    }
};

__device__ double warp_total(double value)
{
    for (int distance = 16; distance; distance /= 2)
        value += __shfl_xor_sync(~0u, value, distance);
    return value;
}

__device__ double block_total(double value)
{
    __shared__ double warps[THREADS / 32];

    value = warp_total(value);
    if (threadIdx.x % 32 == 0)
        warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = warp_total(threadIdx.x % 32 < blockDim.x / 32 ? warps[threadIdx.x % 32] : 0);
    __syncthreads();
    return value;
}

// This thread's packs of one part of one row.
struct Part {
    i64 row, first, end, step;

    __device__ Part(i64 item, i64 parts, i64 size, i64 n)
        : row(item / parts), first(item % parts * size + threadIdx.x * PACK),
          end(min((item % parts + 1) * size, n)), step(blockDim.x * PACK)
    {
    }
};

// This thread's share of the sum of g * u.
__device__ double dot_of(const Inputs &in, const Part &part)
{
    float scale = in.scale(part.row);
    double dot = 0;

    for (i64 first = part.first; first < part.end; first += part.step) {
        Values g, u;
        float sum = 0;
        in.load_g(part.row, first, g);
        in.load_u(part.row, first, scale, u);
        for (int i = 0; i < PACK; i++)
            sum = first + i < part.end ? fmaf(g[i], u[i], sum) : sum;
        dot += sum;
    }
    return dot;
}

// Adds up the threads' sums for one band. Each thread has sums for one pack of columns, and every
// `lanes`-th thread has the same columns. The totals go to `out`, or to `partials` if there are
// several bands.
__device__ void finish_band(const double (&sums)[PACK], const Tensor &out, i64 first_column,
                            int lanes, i64 band, i64 bands, double *partials)
{
    __shared__ double shared[THREADS * PACK];
    int width = lanes * PACK;
    i64 column = first_column + threadIdx.x;

    for (int i = 0; i < PACK; i++)
        shared[threadIdx.x * PACK + i] = sums[i];
    __syncthreads();
    if (threadIdx.x < width && column < out.columns()) {
        double total = 0;
        for (int i = threadIdx.x; i < THREADS * PACK; i += width)
            total += shared[i];
        if (bands == 1)
            out.store_one(column, float(total));
        else
            partials[column * bands + band] = total;
    }
    __syncthreads();
}

// Adds up the bands' partial sums, with one warp for each column.
__device__ void add_bands(const Tensor &out, i64 bands, const double *partials)
{
    i64 column = i64(blockIdx.x) * (THREADS / 32) + threadIdx.x / 32;
    double sum = 0;

    if (!out.dtype || column >= out.columns())
        return;
    for (i64 band = threadIdx.x % 32; band < bands; band += 32)
        sum += partials[column * bands + band];
    sum = warp_total(sum);
    if (threadIdx.x % 32 == 0)
        out.store_one(column, float(sum));
}

} // namespace

// __grid_constant__ lets a layout be indexed where it lies, with no copy in local memory.
#define OPERAND(name) \
    void *name##_data, const __grid_constant__ ovd_layout name##_layout, i64 name##_dtype
#define TENSOR(name) (Tensor{name##_data, name##_layout, name##_dtype})
#define INPUTS (Inputs{TENSOR(dy), TENSOR(x), TENSOR(rstd), TENSOR(weight), weight_offset})
#define KERNEL(name)                                                                      \
    extern "C" __global__ void __launch_bounds__(THREADS, 2)                              \
        name(OPERAND(dy), OPERAND(x), OPERAND(rstd), OPERAND(weight), OPERAND(dresidual), \
             OPERAND(dx), OPERAND(dweight), OPERAND(dbias), float weight_offset, i64 m,   \
             i64 pieces, i64 size, i64 lanes, double *workspace)

KERNEL(rms_norm_backward_dots)
{
    Inputs in = INPUTS;

    for (i64 item = blockIdx.x; item < m * pieces; item += gridDim.x) {
        double dot = block_total(dot_of(in, Part(item, pieces, size, in.x.columns())));
        if (threadIdx.x == 0)
            workspace[item] = dot;
    }
}

KERNEL(rms_norm_backward_dx)
{
    Inputs in = INPUTS;
    i64 n = in.x.columns();

    for (i64 item = blockIdx.x; item < m * pieces; item += gridDim.x) {
        Part part(item, pieces, size, n);
        double dot = pieces == 1 ? dot_of(in, part) : 0;

        for (i64 i = threadIdx.x; pieces > 1 && i < pieces; i += blockDim.x)
            dot += workspace[part.row * pieces + i];

        float mean = float(block_total(dot) / double(n)), scale = in.scale(part.row);
        for (i64 first = part.first; first < part.end; first += part.step) {
            Values g, u, added = {};
            in.load_g(part.row, first, g);
            in.load_u(part.row, first, scale, u);
            if (dresidual_dtype)
                TENSOR(dresidual).load(part.row, first, added);
            for (int i = 0; i < PACK; i++)
                g[i] = fmaf(scale, fmaf(-u[i], mean, g[i]), added[i]);
            TENSOR(dx).store(part.row, first, g);
        }
    }
}

// `lanes` threads lie side by side in a row, and the block takes THREADS / lanes rows at a time.
KERNEL(rms_norm_backward_bands)
{
    Inputs in = INPUTS;
    i64 n = in.x.columns(), width = lanes * PACK, tiles = (n + width - 1) / width;

    for (i64 item = blockIdx.x; item < tiles * pieces; item += gridDim.x) {
        i64 band = item / tiles, corner = item % tiles * width;
        i64 first = corner + threadIdx.x % lanes * PACK;
        i64 end = first < n ? min((band + 1) * size, m) : 0;
        double weights[PACK] = {}, biases[PACK] = {};

        for (i64 row = band * size + threadIdx.x / lanes; row < end; row += THREADS / lanes) {
            Values dy, u = {};
            in.dy.load(row, first, dy);
            if (dweight_dtype)
                in.load_u(row, first, in.scale(row), u);
            for (int i = 0; i < PACK; i++) {
                weights[i] += dy[i] * u[i];
                biases[i] += dy[i];
            }
        }
        if (dweight_dtype)
            finish_band(weights, TENSOR(dweight), corner, int(lanes), band, pieces, workspace);
        if (dbias_dtype)
            finish_band(biases, TENSOR(dbias), corner, int(lanes), band, pieces,
                        workspace + n * pieces);
    }
}

KERNEL(rms_norm_backward_totals)
{
    add_bands(TENSOR(dweight), pieces, workspace);
    add_bands(TENSOR(dbias), pieces, workspace + TENSOR(x).columns() * pieces);
}
