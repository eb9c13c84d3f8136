// With u = x * rstd and g = dy * (weight + offset): dx = rstd * (g - u * mean(g * u)) + dresidual
// for each row, and dweight and dbias are the sums of dy * u and of dy over the rows. The planner
// defines X_DTYPE, DY_DTYPE and so on as each operand's dtype, or 0 if the caller left it out.
#include "number.cuh"

// Eight elements, which are copied with 16-byte loads or stores.
template <int TYPE> struct alignas(16) Eight {
    Number<TYPE> at[8];
};

template <int TYPE> __device__ Eight<TYPE> load(const Number<TYPE> *first)
{
    return *reinterpret_cast<const Eight<TYPE> *>(first);
}

// The total over this thread and those a multiple of `step` away. The order of the sum is fixed, so
// every run gives the same bits, which atomicAdd would not.
__device__ float sum_every(unsigned step, float value)
{
    __shared__ float values[512];

    __syncthreads();
    values[threadIdx.x] = value;
    for (unsigned half = blockDim.x / 2; half >= step; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half)
            values[threadIdx.x] += values[threadIdx.x + half];
    }
    __syncthreads();
    return values[threadIdx.x % step];
}

// The arguments, in the order in which the planner passed them. An absent operand is null.
#define PARAMETERS                                                                                 \
    const Number<DY_DTYPE> *dy, const Number<X_DTYPE> *x, const float *rstd,                       \
        const Number<WEIGHT_DTYPE> *weight, const Number<X_DTYPE> *dresidual, Number<X_DTYPE> *dx, \
        Number<DWEIGHT_DTYPE> *dweight, Number<DBIAS_DTYPE> *dbias, long long rows, long long n,   \
        long long dy_stride, long long x_stride, long long dresidual_stride, long long dx_stride,  \
        float offset, long long bands, float *sums

// A block for each row.
extern "C" __global__ void input_gradient(PARAMETERS)
{
    long long row = blockIdx.x;
    float scale = rstd[row], dot = 0;
    auto load_terms = [&](int column, float(&g)[8], float(&u)[8]) {
        Eight<DY_DTYPE> dys = load(dy + row * dy_stride + column);
        Eight<X_DTYPE> xs = load(x + row * x_stride + column);
        Eight<WEIGHT_DTYPE> weights = WEIGHT_DTYPE ? load(weight + column) : Eight<WEIGHT_DTYPE>{};
        // Unrolled, an array lives in registers. Indexed at run time, it would be in local memory.
#pragma unroll
        for (int j = 0; j < 8; j++) {
            g[j] = dys.at[j].get() * (WEIGHT_DTYPE ? weights.at[j].get() + offset : 1.0f);
            u[j] = xs.at[j].get() * scale;
        }
    };
    float g[8], u[8];

    for (int column = threadIdx.x * 8; column < n; column += blockDim.x * 8) {
        load_terms(column, g, u);
#pragma unroll
        for (int j = 0; j < 8; j++)
            dot += g[j] * u[j];
    }

    float mean = sum_every(1, dot) / float(n);
    for (int column = threadIdx.x * 8; column < n; column += blockDim.x * 8) {
        Eight<X_DTYPE> out =
            DRESIDUAL_DTYPE ? load(dresidual + row * dresidual_stride + column) : Eight<X_DTYPE>{};
        load_terms(column, g, u);
#pragma unroll
        for (int j = 0; j < 8; j++)
            out.at[j].set(scale * (g[j] - u[j] * mean) + out.at[j].get());
        *reinterpret_cast<Eight<X_DTYPE> *>(dx + row * dx_stride + column) = out;
    }
}

// A block takes 256 columns of one band, which is 8 rows in every 8 * bands: a row for each warp.
extern "C" __global__ void sum_bands(PARAMETERS)
{
    int band = blockIdx.x % int(bands),
        column = blockIdx.x / int(bands) * 256 + threadIdx.x % 32 * 8;
    float weight_sums[8] = {}, bias_sums[8] = {};

    for (long long row = band * 8 + threadIdx.x / 32; column < n && row < rows; row += bands * 8) {
        Eight<DY_DTYPE> dys = load(dy + row * dy_stride + column);
        Eight<X_DTYPE> xs = load(x + row * x_stride + column);
#pragma unroll
        for (int j = 0; j < 8; j++) {
            weight_sums[j] += dys.at[j].get() * (xs.at[j].get() * rstd[row]);
            bias_sums[j] += dys.at[j].get();
        }
    }
#pragma unroll
    for (int j = 0; j < 8; j++) {
        float weight_sum = DWEIGHT_DTYPE ? sum_every(32, weight_sums[j]) : 0;
        float bias_sum = DBIAS_DTYPE ? sum_every(32, bias_sums[j]) : 0;
        if (threadIdx.x < 32 && column < n) {
            sums[2 * band * n + column + j] = weight_sum;
            sums[(2 * band + 1) * n + column + j] = bias_sum;
        }
    }
}

// A block takes 8 columns of all the bands.
extern "C" __global__ void add_bands(PARAMETERS)
{
    int column = blockIdx.x * 8 + threadIdx.x % 8;
    float weight_sum = 0, bias_sum = 0;

    for (int band = threadIdx.x / 8; band < bands; band += blockDim.x / 8) {
        weight_sum += sums[2 * band * n + column];
        bias_sum += sums[(2 * band + 1) * n + column];
    }
    weight_sum = sum_every(8, weight_sum);
    bias_sum = sum_every(8, bias_sum);
    if (DWEIGHT_DTYPE && threadIdx.x < 8)
        dweight[column].set(weight_sum);
    if (DBIAS_DTYPE && threadIdx.x < 8)
        dbias[column].set(bias_sum);
}
