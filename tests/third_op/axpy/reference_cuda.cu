// axpy on a GPU. The parameters are those that axpy_plan passes.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "ovd_override.h"

template <typename T>
static __device__ void add(const T *x, const ovd_layout &xs, T *y, const ovd_layout &ys,
                           float alpha)
{
    long long step = gridDim.x * blockDim.x;

    for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < xs.size[0]; i += step) {
        long long from = i * xs.stride[0], to = i * ys.stride[0];
        y[to] = T(fmaf(alpha, float(x[from]), float(y[to])));
    }
}

extern "C" __global__ void axpy(const void *x, ovd_layout xs, void *y, ovd_layout ys,
                                long long dtype, float alpha)
{
    if (dtype == OVD_F32)
        add(static_cast<const float *>(x), xs, static_cast<float *>(y), ys, alpha);
    else if (dtype == OVD_F16)
        add(static_cast<const __half *>(x), xs, static_cast<__half *>(y), ys, alpha);
    else
        add(static_cast<const __nv_bfloat16 *>(x), xs, static_cast<__nv_bfloat16 *>(y), ys, alpha);
}
