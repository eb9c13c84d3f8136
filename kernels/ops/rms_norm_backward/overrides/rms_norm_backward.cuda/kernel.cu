// rms_norm_backward from one read of x and dy.
//
// Blocks stay for the whole launch. A thread keeps the same columns from row to row, so its part of
// dweight and dbias stays in registers.
//
// DTYPE is x's dtype and DY_DTYPE dy's. WEIGHT, DWEIGHT and DBIAS are dtypes, or 0. DX and
// DRESIDUAL say that those tensors are there, and OFFSET that weight_offset is not zero.
#define TEAM_BARRIERS 1
#include "column_sums.cuh"
#include "feed.cuh"

using Weights = Window<or_dtype(WEIGHT)>;

// After the ring come the weights, and then with SHIFTED each team's window on dx.
constexpr int WEIGHT_PACKS = WEIGHT ? LANES * HELD * Weights::WIDTH : 0;

struct Arguments {
    Inputs inputs;
    Rows<DTYPE> dx;
    const char *weight;
    float offset;
    float *sums, *partials;
};

// Turns the thread's `i`th values of dy into g.
__device__ inline void apply_weights(float *values, float offset, const Seat &seat, int i)
{
    if constexpr (WEIGHT != 0) {
        Group<or_dtype(WEIGHT)> weights;
        float factors[VALUES];

        for (int k = 0; k < weights.PACKS; k++)
            weights.packs[k] = dynamic_shared[RING_PACKS + seat.pack(i) * weights.PACKS + k];
        weights.spread(factors);
        for (int k = 0; k < VALUES; k++)
            values[k] *= OFFSET ? factors[k] + offset : factors[k];
    }
}

__device__ inline void keep_weights(const char *weight, const Seat &seat)
{
#pragma unroll
    for (int i = 0; WEIGHT && seat.team == 0 && i < HELD; i++)
        Weights{dynamic_shared + RING_PACKS}.put(load_columns<or_dtype(WEIGHT)>(weight, seat, i),
                                                 seat, i);
    __syncthreads();
}

// Adds a row to the column sums, and returns the thread's part of the sum of g * u.
__device__ inline float accumulate(Share &share, float offset, ColumnSums &dweight,
                                   ColumnSums &dbias, const Seat &seat)
{
    float sum = 0;

#pragma unroll
    for (int i = 0; i < HELD; i++) {
        float dy[VALUES], u[VALUES];
        share.dy[i].spread(dy);
        share.x[i].spread(u);
        for (int k = 0; k < VALUES; k++) {
            u[k] *= share.rstd;
            dweight.values[i][k] = fmaf(dy[k], u[k], dweight.values[i][k]);
            dbias.values[i][k] += dy[k];
        }
        apply_weights(dy, offset, seat, i);
        for (int k = 0; k < VALUES; k++)
            sum = fmaf(dy[k], u[k], sum);
        share.dy[i].stay_packed();
        share.x[i].stay_packed();
    }
    return sum;
}

__device__ inline void write_dx(const Arguments &args, const Share &share, float mean, unsigned row,
                                const Seat &seat)
{
    Window<DTYPE> window = {dynamic_shared + RING_PACKS + WEIGHT_PACKS +
                            seat.team * Window<DTYPE>::PACKS};
    char *to = args.dx.at(row, seat);
    bool live = row < args.inputs.m;

#pragma unroll
    for (int i = 0; i < HELD; i++) {
        float values[VALUES], x[VALUES], added[VALUES];
        if (!live || !seat.has(i))
            continue;
        share.dy[i].spread(values);
        share.x[i].spread(x);
        if (DRESIDUAL)
            share.dresidual[i].spread(added);
        apply_weights(values, args.offset, seat, i);
        for (int k = 0; k < VALUES; k++) {
            float centred = fmaf(x[k] * share.rstd, -mean, values[k]);
            values[k] = DRESIDUAL ? fmaf(centred, share.rstd, added[k]) : centred * share.rstd;
        }
        if (SHIFTED)
            window.put(Group<DTYPE>::of(values), seat, i);
        else
            store(reinterpret_cast<Pack *>(to) + seat.pack(i), repack<DTYPE>(values));
    }
    if (SHIFTED) {
        team_sync();
        if (live)
            window.flush(to, seat.columns, seat);
    }
}

template <Pass PASS> __device__ inline void differentiate(const Arguments &args)
{
    Seat seat(blockIdx.x);
    unsigned crews = gridDim.x / PARTS, step = crews * TEAMS;
    RowSum row_sum;
    ColumnSums dweight, dbias;

    prefetch_row(args.inputs, seat.crew * TEAMS + seat.team, seat);
    if (PASS == SUM_PASS || DWEIGHT || DBIAS) // row_totals or add_crews follows
        launch_dependents();
    await_earlier_kernel();
    Feed<PASS> feed(args.inputs, seat, seat.crew * TEAMS + seat.team, step);
    keep_weights(args.weight, seat);
#pragma unroll 1
    for (unsigned first = seat.crew * TEAMS; first < args.inputs.m; first += step) {
        unsigned row = first + seat.team;
        Share share;

        // The shuffle changes nothing. It keeps the compiler from holding every address in a
        // register from one row to the next, for which shifted rows have no room.
        if (SHIFTED)
            seat.lane = __shfl_sync(~0u, seat.lane, threadIdx.x % 32);
        feed.take(row, share);
        float sum = accumulate(share, args.offset, dweight, dbias, seat);
        if (!DX)
            continue;
        sum = PASS == APPLY_PASS ? share.total : row_sum(sum, seat);
        if (PASS != SUM_PASS)
            write_dx(args, share, sum * (1.0f / N), row, seat);
        else if (seat.lane == 0)
            args.sums[i64(row) * PARTS + seat.part] = sum;
    }
    await_fetches<0>();
    if (PASS != SUM_PASS && DWEIGHT)
        dweight.write(args.partials + i64(seat.crew) * N, seat);
    if (PASS != SUM_PASS && DBIAS)
        dbias.write(args.partials + i64((DWEIGHT ? crews : 0) + seat.crew) * N, seat);
}

extern "C" __global__ void CREW_DIMENSIONS __launch_bounds__(THREADS, 1)
    rms_norm_backward(ROWS_PARAMETERS(dy), ROWS_PARAMETERS(x), ROWS_PARAMETERS(dresidual),
                      ROWS_PARAMETERS(dx), const float *rstd, const char *weight, float offset,
                      i64 m, i64 pass, float *sums, const float *totals, float *partials)
{
    Arguments args = {{ROWS(dy), ROWS(x), ROWS(dresidual), rstd, totals, unsigned(m)},
                      ROWS(dx),
                      weight,
                      offset,
                      sums,
                      partials};

    if constexpr (!TWO_PASSES)
        differentiate<ONLY_PASS>(args);
    else if (pass == SUM_PASS)
        differentiate<SUM_PASS>(args);
    else
        differentiate<APPLY_PASS>(args);
}
