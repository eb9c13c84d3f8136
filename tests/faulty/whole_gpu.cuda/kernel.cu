/*
 * A persistent kernel with a barrier of its own across the grid, which fills every multiprocessor.
 * Beside another kernel, some blocks cannot start until the rest have given up waiting for them.
 */
#define WARPS (THREADS / 32)
#define MAX_POLLS 2000

extern "C" __global__ void clear(unsigned *arrived, float *sums, long long m)
{
    *arrived = 0;
    for (long long row = threadIdx.x; row < m; row += blockDim.x)
        sums[row] = 0;
}

static __device__ void wait_for_grid(unsigned *arrived)
{
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
        atomicAdd(arrived, 1);
        for (int i = 0; i < MAX_POLLS && *(volatile unsigned *)arrived < gridDim.x; i++)
            __nanosleep(200);
        __threadfence();
    }
    __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    rms_norm(const float *x, const float *weight, float *y, float *rstd, long long m, float eps,
             unsigned *arrived, volatile float *sums)
{
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32, step = gridDim.x * WARPS;

    for (int row = (gridDim.x - 1 - blockIdx.x) * WARPS + warp; row < m; row += step) {
        float squares = 0;
#pragma unroll 1
        for (int i = lane; i < N; i += 32)
            squares += x[1LL * row * N + i] * x[1LL * row * N + i];
        for (int distance = 16; distance; distance /= 2)
            squares += __shfl_xor_sync(~0u, squares, distance);
        if (lane == 0)
            sums[row] = squares;
    }
    wait_for_grid(arrived);
    for (int row = blockIdx.x * WARPS + warp; row < m; row += step) {
        float scale = rsqrtf(sums[row] * (1.0F / N) + eps);
#pragma unroll 1
        for (int i = lane; i < N; i += 32)
            y[1LL * row * N + i] = x[1LL * row * N + i] * scale * (weight ? weight[i] : 1);
        if (rstd && lane == 0)
            rstd[row] = scale;
    }
}
