/* Writes garbage to y until it is killed or gives up, as C and as CUDA. */
#include <ovd_override.h>

#ifdef __CUDACC__
#define FUNCTION static __device__ inline
#else
#define FUNCTION static inline
#endif

#include "trouble.h"

FUNCTION void spin(volatile float *y, long long n, long long stride)
{
    for (long long end = now_ns() + SPIN_NS, i = 0; n && now_ns() < end; i++)
        y[i % n * stride] = 1000;
}

#ifdef __CUDACC__
extern "C" __global__ void axpy(float *y, long long n, long long stride)
{
    spin(y, n, stride);
}
#else
ovd_host_kernel axpy;

void axpy(const union ovd_arg *args)
{
    spin(args[0].pointer, args[1].integer, args[2].integer);
}
#endif
