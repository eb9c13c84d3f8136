// y = h / sqrt(mean(h^2) + eps) * (weight + offset) + bias, with a block for each row, where h is x
// or x + residual. The planner defines DTYPE as x's dtype, OUT_DTYPE as y's, WEIGHT and BIAS as
// those operands' or 0, RESIDUAL as whether there is one, and ROUND as round_before_weight.
//
// y may be x, and residual_out may be residual, so no element is read after it is written over, and
// no pointer is __restrict__.
#include "number.cuh"

// Copying a whole pack takes 16-byte loads or stores, which a kernel needs to keep memory busy.
constexpr int PACK = 8;

template <int TYPE> struct alignas(16) Pack {
    Number<TYPE> at[PACK];
};

__device__ Pack<DTYPE> load_h(const Pack<DTYPE> *x, const Pack<DTYPE> *residual, long long at)
{
    Pack<DTYPE> h = *x;

    if (RESIDUAL) {
        Pack<DTYPE> added = residual[at];
#pragma unroll
        for (int j = 0; j < PACK; j++)
            h.at[j].set(h.at[j].get() + added.at[j].get());
    }
    return h;
}

// Every thread gets the total. The order of the sum is fixed, so every run gives the same bits,
// which atomicAdd would not.
__device__ float block_sum(float value)
{
    __shared__ float warps[32];

    for (int distance = 16; distance; distance /= 2)
        value += __shfl_xor_sync(~0u, value, distance);
    if (threadIdx.x % 32 == 0)
        warps[threadIdx.x / 32] = value;
    __syncthreads();

    float total = 0;
    for (unsigned i = 0; i < blockDim.x / 32; i++)
        total += warps[i];
    return total;
}

// The arguments come in the order in which the planner passed them. One that the caller left out
// is null.
extern "C" __global__ void rms_norm(const Number<DTYPE> *x, const Pack<WEIGHT> *weight,
                                    Number<OUT_DTYPE> *y, float *rstd, long long n,
                                    long long x_stride, long long y_stride, float eps, float offset,
                                    const Pack<BIAS> *bias, const Pack<DTYPE> *residual,
                                    Pack<DTYPE> *residual_out)
{
    auto *from = reinterpret_cast<const Pack<DTYPE> *>(x + blockIdx.x * x_stride);
    auto *to = reinterpret_cast<Pack<OUT_DTYPE> *>(y + blockIdx.x * y_stride);
    int packs = int(n / PACK);
    long long first = blockIdx.x * (n / PACK); // the row's first pack in the residuals
    float sum = 0;

    for (int i = threadIdx.x; i < packs; i += blockDim.x) {
        Pack<DTYPE> pack = load_h(from + i, residual, first + i);
        // Unrolled, the array lives in registers. Indexed at run time, it would be in local memory.
#pragma unroll
        for (int j = 0; j < PACK; j++)
            sum += pack.at[j].get() * pack.at[j].get();
    }

    float scale = rsqrtf(block_sum(sum) / float(n) + eps);
    for (int i = threadIdx.x; i < packs; i += blockDim.x) {
        Pack<DTYPE> pack = load_h(from + i, residual, first + i);
        Pack<WEIGHT> weights = WEIGHT ? weight[i] : Pack<WEIGHT>{};
        Pack<BIAS> biases = BIAS ? bias[i] : Pack<BIAS>{};
        Pack<OUT_DTYPE> out;
#pragma unroll
        for (int j = 0; j < PACK; j++) {
            Number<ROUND ? DTYPE : OVD_F32> normal;
            normal.set(pack.at[j].get() * scale);
            float value = normal.get() * (WEIGHT ? weights.at[j].get() + offset : 1.0f);
            out.at[j].set(BIAS ? value + biases.at[j].get() : value);
        }
        if (RESIDUAL)
            residual_out[first + i] = pack;
        to[i] = out;
    }
    if (rstd && threadIdx.x == 0)
        rstd[blockIdx.x] = scale;
}
