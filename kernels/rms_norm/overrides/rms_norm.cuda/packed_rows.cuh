// Rows of whole packs. With SLICED, there are gaps between them.
#pragma once

#include "pack.cuh"
#include "team.cuh"

constexpr int VALUES = PACK_VALUES<DTYPE>;
constexpr int PACKS = N / VALUES;
constexpr int HELD = (PACKS + LANES - 1) / LANES;
constexpr int OUT_PARTS = VALUES / PACK_VALUES<OUT_DTYPE>; // the packs of y for one of x

static_assert(N % VALUES == 0, "a row is whole packs");
static_assert(HELD <= 8, "a thread's part of a row fits its registers");
static_assert(WEIGHT == 0 || WEIGHT == DTYPE || WEIGHT == OVD_F32, "as the op's contract says");
static_assert(OUT_DTYPE == DTYPE || OUT_DTYPE == OVD_F32, "as the op's contract says");

// The weights for one pack of x.
struct Weights {
    static constexpr int TYPE = WEIGHT ? WEIGHT : DTYPE;
    static constexpr int PARTS = VALUES / PACK_VALUES<TYPE>;
    Pack parts[PARTS];

    __device__ void fetch(const Pack *weight, int pack)
    {
        for (int i = 0; WEIGHT && i < PARTS; i++)
            parts[i] = load(weight + pack * PARTS + i);
    }

    __device__ void apply(float *values, float offset) const
    {
        float factors[VALUES];
        for (int i = 0; WEIGHT && i < PARTS; i++)
            unpack<TYPE>(parts[i], factors + i * PACK_VALUES<TYPE>);
        for (int i = 0; WEIGHT && i < VALUES; i++)
            values[i] *= OFFSET ? factors[i] + offset : factors[i];
    }
};

// Speed follows the bytes that a multiprocessor has in flight, and so how many blocks it holds.
// These are the fewest registers that each form takes without spilling.
constexpr bool WEIGHT_FIRST = HELD <= 2;
constexpr bool PLAIN = Weights::PARTS == 1 && OUT_PARTS == 1 && !SLICED;
constexpr bool TWO_LARGE_BLOCKS_FIT = THREADS > 256 && PLAIN &&__CUDA_ARCH__ >= 900;
constexpr int REGISTERS = HELD <= 2                           ? (PLAIN ? 40 : 48)
                          : HELD <= 4 || TWO_LARGE_BLOCKS_FIT ? 64
                                                              : 80;
constexpr int RESIDENT_WARPS = 16384 / (32 * REGISTERS) * 4; // the register file is in quarters
constexpr int RESIDENT = RESIDENT_WARPS / (THREADS / 32);

// Whether a thread's `i`th pack lies in the row. Only for the last ones is that not a constant.
__device__ inline bool in_row(int i, int pack)
{
    return (i + 1) * LANES <= PACKS || pack < PACKS;
}

// Spare threads reread the last pack: ptxas would issue loads with a condition one by one.
__device__ inline int clamped(int i, int pack)
{
    return in_row(i, pack) ? pack : PACKS - 1;
}

// The launch may start while the kernel before it is ending. Meanwhile the first `eager` blocks
// draw two blocks' worth of x each into L2, which stays coherent with whatever is still written.
__device__ inline void await_earlier_kernel(const Pack *x, i64 eager)
{
#if __CUDA_ARCH__ >= 900
    constexpr int SHARE = 2 * TEAMS * PACKS;
    if (!SLICED && threadIdx.x == 0 && blockIdx.x < eager)
        asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(
                         x + blockIdx.x * SHARE),
                     "n"(SHARE * int(sizeof(Pack))), "l"(input_policy()));
    asm volatile("griddepcontrol.launch_dependents;");
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Row r of x starts r / inner * x_outer + r % inner * x_inner packs in, and of y r * y_step.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    rms_norm(const Pack *x, const Pack *weight, Pack *y, float *rstd, float eps, float offset,
             i64 m, i64 eager, i64 inner, i64 x_outer, i64 x_inner, i64 y_step)
{
    int lane = TEAMS == 1 ? threadIdx.x : threadIdx.x % LANES;
    // There are under 2^31 rows. A second register for this would make some forms spill.
    unsigned row = blockIdx.x * TEAMS + (TEAMS == 1 ? 0 : threadIdx.x / LANES);
    // A team past the last row still takes part in its warp's shuffles and its block's barriers.
    bool live = TEAMS == 1 || row < m;
    row = live ? row : unsigned(m - 1);
    unsigned outer = SLICED ? row / unsigned(inner) : 0;
    const Pack *from =
        x + (SLICED ? outer * x_outer + (row - outer * inner) * x_inner : i64(row) * PACKS);
    Pack *to = y + i64(row) * (SLICED ? y_step : PACKS * OUT_PARTS);
    Pack held[HELD];
    Weights weights[HELD];

    await_earlier_kernel(x, eager);
#pragma unroll
    for (int i = 0, pack = lane; i < HELD; i++, pack += LANES)
        held[i] = load_once(from + clamped(i, pack));
#pragma unroll
    for (int i = 0, pack = lane; WEIGHT_FIRST && i < HELD; i++, pack += LANES)
        weights[i].fetch(weight, clamped(i, pack));

    float values[VALUES], squares = 0;
#pragma unroll
    for (int i = 0, pack = lane; i < HELD; i++, pack += LANES) {
        float with_pack = squares;
        unpack<DTYPE>(held[i], values);
        for (float value : values)
            with_pack = fmaf(value, value, with_pack);
        squares = in_row(i, pack) ? with_pack : squares;
        keep_packed(held[i]);
    }

    float scale = rsqrtf(fmaf(team_sum(squares), 1.0f / N, eps));
#pragma unroll
    for (int i = 0, pack = lane; i < HELD; i++, pack += LANES) {
        if (!live || !in_row(i, pack))
            continue;
        if (!WEIGHT_FIRST)
            weights[i].fetch(weight, pack);
        unpack<DTYPE>(held[i], values);
        for (float &value : values)
            value *= scale;
        if (ROUND)
            unpack<DTYPE>(repack<DTYPE>(values), values);
        weights[i].apply(values, offset);
        for (int part = 0; part < OUT_PARTS; part++)
            store(to + pack * OUT_PARTS + part,
                  repack<OUT_DTYPE>(values + part * PACK_VALUES<OUT_DTYPE>));
    }
    if (rstd)
        write_rstd(rstd, m, scale);
}
