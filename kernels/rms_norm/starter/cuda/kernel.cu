// y = x / sqrt(mean(x^2) + eps) * (weight + offset), with a block for each row. The planner defines
// DTYPE as x's dtype, OUT_DTYPE as y's, WEIGHT as the weight's or 0, and ROUND as
// round_before_weight.
#include "number.cuh"

// Copying a whole pack takes 16-byte loads or stores, which a kernel needs to keep memory busy.
constexpr int PACK = 8;

template <int TYPE> struct alignas(16) Pack {
    Number<TYPE> at[PACK];
};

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
                                    long long x_stride, long long y_stride, float eps, float offset)
{
    auto *from = reinterpret_cast<const Pack<DTYPE> *>(x + blockIdx.x * x_stride);
    auto *to = reinterpret_cast<Pack<OUT_DTYPE> *>(y + blockIdx.x * y_stride);
    int packs = int(n / PACK);
    float sum = 0;

    for (int i = threadIdx.x; i < packs; i += blockDim.x) {
        Pack<DTYPE> pack = from[i];
        // Unrolled, the array lives in registers. Indexed at run time, it would be in local memory.
#pragma unroll
        for (int j = 0; j < PACK; j++)
            sum += pack.at[j].get() * pack.at[j].get();
    }

    float scale = rsqrtf(block_sum(sum) / float(n) + eps);
    for (int i = threadIdx.x; i < packs; i += blockDim.x) {
        Pack<DTYPE> pack = from[i];
        Pack<WEIGHT> weights = WEIGHT ? weight[i] : Pack<WEIGHT>{};
        Pack<OUT_DTYPE> out;
#pragma unroll
        for (int j = 0; j < PACK; j++) {
            Number<ROUND ? DTYPE : OVD_F32> normal;
            normal.set(pack.at[j].get() * scale);
            out.at[j].set(normal.get() * (WEIGHT ? weights.at[j].get() + offset : 1.0f));
        }
        to[i] = out;
    }
    if (rstd && threadIdx.x == 0)
        rstd[blockIdx.x] = scale;
}
