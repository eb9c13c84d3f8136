// rms_norm with each row held in registers, so that x is read once and y written once.
//
// DTYPE is x's dtype and OUT_DTYPE y's. WEIGHT and BIAS are dtypes, or 0. RESIDUAL says that there
// is one, OFFSET that weight_offset is not zero, and ROUND is round_before_weight. Nothing here
// depends on the number of rows, so neither do a row's bits. A thread writes an element only after
// it has been read, so outputs may lie on inputs.
#define TEAM_BARRIERS 0
#include "row_sum.cuh"

// Rows go through windows when threads cannot reach their own columns in whole sectors.
constexpr bool STAGED = SHIFTED || OUT_DTYPE != DTYPE;
constexpr int TEAM_PACKS = Window<OUT_DTYPE>::PACKS + RESIDUAL * Window<DTYPE>::PACKS;

constexpr int LOADED = HELD * (1 + RESIDUAL);
constexpr int WEIGHT_WIDTH = Group<or_dtype(WEIGHT)>::PACKS;
constexpr bool WEIGHT_FIRST = STAGED ? HELD * WEIGHT_WIDTH <= 4 : LOADED <= 2;

// Speed follows the bytes that a multiprocessor has in flight, and so how many blocks it holds.
// These are about the fewest registers that each form takes without spilling.
constexpr bool PLAIN = WEIGHT_WIDTH == 1 && !BIAS && !SLICED;
constexpr bool TWO_LARGE_BLOCKS_FIT = THREADS > 256 && PLAIN && (__CUDA_ARCH__ >= 900);
constexpr int FOR_EIGHT = TWO_LARGE_BLOCKS_FIT                   ? 64
                          : SLICED && BIAS && (WEIGHT_WIDTH > 1) ? 96
                                                                 : 80;
constexpr int REGISTERS = STAGED || SHIFTED_VECTORS ? (LOADED <= 2   ? 64
                                                       : LOADED <= 4 ? 96
                                                                     : 128)
                          : LOADED <= 2             ? (PLAIN ? 40 : 56)
                          : LOADED <= 4             ? 64
                          : LOADED <= 8             ? FOR_EIGHT
                                                    : 128;
constexpr int RESIDENT_WARPS = 16384 / (32 * REGISTERS) * 4; // the register file is in quarters
constexpr int RESIDENT = RESIDENT_WARPS / (THREADS / 32);

struct Arguments {
    Rows<DTYPE> x, residual, residual_out;
    Rows<OUT_DTYPE> y;
    const char *weight, *bias;
    float *rstd, *sums, *totals;
    float eps, offset;
    unsigned m;
};

// One thread's share of one row.
class Share
{
    const Arguments &args;
    const Seat &seat;
    unsigned row;
    bool live; // a team past the last row still takes part in its block's shuffles and barriers
    Group<DTYPE> h[HELD];
    Group<or_dtype(WEIGHT)> weights[HELD];

    // y takes x's window, and residual_out the residual's.
    template <int TYPE> __device__ Window<TYPE> window(bool of_residual) const
    {
        return {dynamic_shared + seat.team * TEAM_PACKS + of_residual * Window<OUT_DTYPE>::PACKS};
    }

    template <int TYPE>
    __device__ void put(const Rows<TYPE> &rows, bool of_residual, const Group<TYPE> &group, int i)
    {
        if (STAGED)
            window<TYPE>(of_residual).put(group, seat, i);
        else if (live && seat.has(i))
            store(reinterpret_cast<Pack *>(rows.at(row, seat)) + seat.pack(i), group.packs[0]);
    }

    __device__ Group<DTYPE> get(const char *from, bool of_residual, int i) const
    {
        if (STAGED)
            return window<DTYPE>(of_residual).get(from, seat, i);
        return {load_once(reinterpret_cast<const Pack *>(from) + seat.clamped(i))};
    }

    __device__ void fetch_weights(int i)
    {
        if constexpr (WEIGHT != 0)
            weights[i] = load_columns<or_dtype(WEIGHT)>(args.weight, seat, i);
    }

    __device__ void fetch_first_weights()
    {
#pragma unroll
        for (int i = 0; WEIGHT_FIRST && i < HELD; i++)
            fetch_weights(i);
    }

  public:
    __device__ Share(const Arguments &args, const Seat &seat)
        : args(args), seat(seat), row(seat.crew * TEAMS + seat.team),
          live(TEAMS == 1 || row < args.m)
    {
        row = live ? row : args.m - 1;
    }

    // Takes h from `x`. With ADD, that is x + residual, which also goes to residual_out.
    template <bool ADD> __device__ void read(const Rows<DTYPE> &x)
    {
        const char *from = x.at(row, seat), *residual = args.residual.at(row, seat);
        Group<DTYPE> added[HELD];

        if (STAGED) {
            bool near_end = is_near_end(row, args.m);
            window<DTYPE>(false).fetch(from, seat.columns, near_end, seat);
            if (ADD)
                window<DTYPE>(true).fetch(residual, seat.columns, near_end, seat);
            commit_fetches();
            fetch_first_weights();
            await_fetches<0>();
        }
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            h[i] = get(from, false, i);
            if (ADD)
                added[i] = get(residual, true, i);
        }
        if (!STAGED)
            fetch_first_weights();
#pragma unroll
        for (int i = 0; ADD && i < HELD; i++) {
            float values[VALUES], more[VALUES];
            h[i].spread(values);
            added[i].spread(more);
            for (int k = 0; k < VALUES; k++)
                values[k] += more[k];
            h[i] = Group<DTYPE>::of(values);
        }
        if (STAGED)
            team_sync();
#pragma unroll
        for (int i = 0; ADD && i < HELD; i++)
            put(args.residual_out, true, h[i], i);
    }

    __device__ float squares()
    {
        float values[VALUES], sum = 0;

#pragma unroll
        for (int i = 0; i < HELD; i++) {
            float with_pack = sum;
            h[i].spread(values);
            for (float value : values)
                with_pack = fmaf(value, value, with_pack);
            sum = STAGED || seat.has(i) ? with_pack : sum;
            h[i].stay_packed();
        }
        return sum;
    }

    __device__ void write_y(float scale)
    {
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            float values[VALUES], factors[VALUES], terms[VALUES];
            // Without a barrier, ptxas starts every load of this loop at once, and then spills.
            if (HELD > 4 && (BIAS || (STAGED && i % 2 == 0)))
                __syncwarp();
            if (!live || !seat.has(i))
                continue;
            if (!WEIGHT_FIRST)
                fetch_weights(i);
            if constexpr (BIAS != 0)
                load_columns<or_dtype(BIAS)>(args.bias, seat, i).spread(terms);
            h[i].spread(values);
            for (float &value : values)
                value = __fmul_rn(value, scale);
            if (ROUND)
                Group<DTYPE>::of(values).spread(values);
            if (WEIGHT)
                weights[i].spread(factors);
            for (int k = 0; k < VALUES; k++) {
                float factor = !WEIGHT ? 1 : OFFSET ? factors[k] + args.offset : factors[k];
                values[k] = BIAS ? fmaf(values[k], factor, terms[k]) : values[k] * factor;
            }
            put(args.y, false, Group<OUT_DTYPE>::of(values), i);
        }
    }

    __device__ void flush(bool y, bool residual_out) const
    {
        if (!STAGED)
            return;
        team_sync();
        if (live && residual_out)
            window<DTYPE>(true).flush(args.residual_out.at(row, seat), seat.columns, seat);
        if (live && y)
            window<OUT_DTYPE>(false).flush(args.y.at(row, seat), seat.columns, seat);
    }
};

// Narrow rows have many rstd for few bytes of x, so a block writes them together, in whole sectors.
__device__ inline void write_rstd(const Arguments &args, const Seat &seat, float scale)
{
    unsigned first = seat.crew * TEAMS;

    if constexpr (LANES <= 32) {
        __shared__ float scales[TEAMS];
        if (seat.lane == 0)
            scales[seat.team] = scale;
        __syncthreads();
        if (threadIdx.x < TEAMS && first + threadIdx.x < args.m)
            args.rstd[first + threadIdx.x] = scales[threadIdx.x];
    } else if (seat.lane == 0 && seat.part == 0 && first + seat.team < args.m) {
        args.rstd[first + seat.team] = scale;
    }
}

// While the kernel before is ending, the first `eager` blocks fetch two blocks' worth of x each.
__device__ inline void start_early(const char *x, i64 eager)
{
    constexpr int SHARE = 2 * TEAMS * (i64(N) / PARTS / VALUES);

    if (!SLICED && SHARE && threadIdx.x == 0 && blockIdx.x < eager)
        prefetch(x + blockIdx.x * SHARE * sizeof(Pack), SHARE);
}

template <Pass PASS> __device__ inline void normalise(const Arguments &args)
{
    // A second pass goes backwards, to start with what the first has left in L2.
    Seat seat(PASS == APPLY_PASS ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    Share share(args, seat);
    RowSum row_sum;
    constexpr bool ADD = RESIDUAL && PASS != APPLY_PASS;

    if (PASS == SUM_PASS)
        launch_dependents();
    await_earlier_kernel();
    share.read<ADD>(RESIDUAL && !ADD ? args.residual_out : args.x);

    float total = PASS == APPLY_PASS ? args.totals[seat.crew] : row_sum(share.squares(), seat);
    float scale = rsqrtf(fmaf(total, 1.0f / N, args.eps));
    if (PASS != SUM_PASS)
        share.write_y(scale);
    else if (seat.lane == 0)
        args.sums[blockIdx.x] = total;
    share.flush(PASS != SUM_PASS, ADD);
    if (PASS != SUM_PASS && args.rstd)
        write_rstd(args, seat, scale);
}

extern "C" __global__ void CREW_DIMENSIONS __launch_bounds__(THREADS, RESIDENT)
    rms_norm(ROWS_PARAMETERS(x), ROWS_PARAMETERS(residual), ROWS_PARAMETERS(residual_out),
             ROWS_PARAMETERS(y), const char *weight, const char *bias, float *rstd, float eps,
             float offset, i64 m, i64 eager, i64 pass, float *sums, float *totals)
{
    Arguments args = {
        ROWS(x), ROWS(residual), ROWS(residual_out), ROWS(y), weight, bias, rstd, sums, totals,
        eps,     offset,         unsigned(m)};

    start_early(x, eager);
    if constexpr (!TWO_PASSES)
        normalise<ONLY_PASS>(args);
    else if (pass == SUM_PASS)
        normalise<SUM_PASS>(args);
    else
        normalise<APPLY_PASS>(args);
}
