// rms_norm with each row held in registers, so that x is read once and y written once.
//
// A team of LANES threads takes a row of N elements, and a block of THREADS threads holds one team
// or several. DTYPE is x's dtype, and WEIGHT the weight's or 0. With SLICED, rows are not packed.
// Nothing here depends on the number of rows, so neither do a row's bits.
#include "pack.cuh"

using i64 = long long;

constexpr int VALUES = PACK_VALUES<DTYPE>;
constexpr int PACKS = N / VALUES;
constexpr int HELD = (PACKS + LANES - 1) / LANES;
constexpr int TEAMS = THREADS / LANES;

static_assert(N % VALUES == 0, "a row is whole packs");
static_assert(LANES % 32 == 0 || 32 % LANES == 0, "a team is whole warps, or an even part of one");
static_assert(THREADS % LANES == 0 && THREADS % 32 == 0, "a block is whole teams and whole warps");
static_assert(HELD <= 8, "a thread's part of a row fits its registers");
static_assert(WEIGHT == 0 || WEIGHT == DTYPE || WEIGHT == OVD_F32, "as the op's contract says");

__device__ inline bool in_row(int pack)
{
    return PACKS % LANES == 0 || pack < PACKS;
}

// Every thread of a team gets the same bits.
__device__ inline float team_sum(float value)
{
    for (int distance = (LANES < 32 ? LANES : 32) / 2; distance; distance /= 2)
        value += __shfl_xor_sync(~0u, value, distance);
    if constexpr (LANES > 32) {
        __shared__ float warps[THREADS / 32];
        if (threadIdx.x % 32 == 0)
            warps[threadIdx.x / 32] = value;
        __syncthreads();
        value = 0;
        for (int i = 0; i < LANES / 32; i++)
            value += warps[threadIdx.x / LANES * (LANES / 32) + i];
    }
    return value;
}

__device__ inline void apply_weight(const Pack *weight, int pack, float *values)
{
    constexpr int TYPE = WEIGHT ? WEIGHT : DTYPE;
    constexpr int PARTS = VALUES / PACK_VALUES<TYPE>;
    float factors[VALUES];

    for (int part = 0; part < PARTS; part++)
        unpack<TYPE>(Pack(weight[pack * PARTS + part]), factors + part * PACK_VALUES<TYPE>);
    for (int i = 0; i < VALUES; i++)
        values[i] *= factors[i];
}

// Row r of x starts r / inner * x_outer + r % inner * x_inner packs in, and of y r * y_step.
extern "C" __global__ void __launch_bounds__(THREADS)
    rms_norm(const Pack *x, const Pack *__restrict__ weight, Pack *__restrict__ y, float *rstd,
             float eps, i64 m, i64 inner, i64 x_outer, i64 x_inner, i64 y_step)
{
    int lane = threadIdx.x % LANES;
    i64 row = i64(blockIdx.x) * TEAMS + threadIdx.x / LANES;
    // A team past the last row still takes part in its warp's shuffles and its block's barrier.
    bool live = TEAMS == 1 || row < m;

    x += SLICED ? row / inner * x_outer + row % inner * x_inner : row * PACKS;
    y += row * (SLICED ? y_step : PACKS);
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif

    Pack held[HELD];
#pragma unroll
    for (int i = 0; i < HELD; i++)
        held[i] = live && in_row(i * LANES + lane) ? load_once(x + i * LANES + lane) : Pack{};

    float values[VALUES], squares = 0;
#pragma unroll
    for (Pack &pack : held) {
        unpack<DTYPE>(pack, values);
        for (float value : values)
            squares = fmaf(value, value, squares);
        keep_packed(pack);
    }

    float scale = rsqrtf(fmaf(team_sum(squares), 1.0f / N, eps));
    if (!live)
        return;
    if (rstd && lane == 0)
        rstd[row] = scale;
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        int pack = i * LANES + lane;
        if (!in_row(pack))
            break;
        unpack<DTYPE>(held[i], values);
        for (float &value : values)
            value *= scale;
        if constexpr (WEIGHT != 0)
            apply_weight(weight, pack, values);
        y[pack] = repack<DTYPE>(values);
    }
}
