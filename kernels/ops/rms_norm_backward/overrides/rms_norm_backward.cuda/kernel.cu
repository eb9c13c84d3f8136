// rms_norm_backward from one read of x and dy. With u = x * rstd and g = dy * (weight + offset), dx
// = rstd * (g - u * mean(g * u)) + dresidual.
//
// Blocks are persistent. A thread keeps the same columns from row to row, so its part of dweight
// and dbias stays in registers.
//
// DTYPE is x's dtype and DY_DTYPE dy's. WEIGHT, DWEIGHT and DBIAS are dtypes, or 0 if absent. DX
// and DRESIDUAL say that those tensors are present, and OFFSET that weight_offset is not zero.
// thread_map.cuh explains the other definitions.
#define NAMED_BARRIERS 1
#include "column_sums.cuh"
#include "prefetch.cuh"

using Weights = RowBuffer<or_dtype(WEIGHT)>;

// Shared memory holds the prefetch stages, the weights, and with MISALIGNED each row's dx buffer.
constexpr int WEIGHT_PACKS = WEIGHT ? ROW_THREADS * THREAD_PACKS * Weights::WIDTH : 0;

struct Arguments {
    Inputs inputs;
    Rows<DTYPE> dx;
    const char *weight;
    float offset;
    float *sums, *partials;
};

// Turns the thread's `i`th values of dy into g.
__device__ inline void apply_weights(float *values, float offset, const ThreadMap &thread_map,
                                     int i)
{
    if constexpr (WEIGHT != 0) {
        Fragment<or_dtype(WEIGHT)> weights;
        float factors[VALUES];

        for (int k = 0; k < weights.PACKS; k++)
            weights.packs[k] =
                dynamic_shared[PIPELINE_PACKS + thread_map.pack(i) * weights.PACKS + k];
        weights.to_floats(factors);
        for (int k = 0; k < VALUES; k++)
            values[k] *= OFFSET ? factors[k] + offset : factors[k];
    }
}

__device__ inline void keep_weights(const char *weight, const ThreadMap &thread_map)
{
#pragma unroll
    for (int i = 0; WEIGHT && thread_map.block_row == 0 && i < THREAD_PACKS; i++)
        Weights{dynamic_shared + PIPELINE_PACKS}.put(
            load_columns<or_dtype(WEIGHT)>(weight, thread_map, i), thread_map, i);
    __syncthreads();
}

// Adds a row to the column sums, and returns the thread's part of the sum of g * u.
__device__ inline float accumulate(RowFragments &fragments, float offset, ColumnSums &dweight,
                                   ColumnSums &dbias, const ThreadMap &thread_map)
{
    float sum = 0;

#pragma unroll
    for (int i = 0; i < THREAD_PACKS; i++) {
        float dy[VALUES], u[VALUES];
        fragments.dy[i].to_floats(dy);
        fragments.x[i].to_floats(u);
        for (int k = 0; k < VALUES; k++) {
            u[k] *= fragments.rstd;
            dweight.values[i][k] = fmaf(dy[k], u[k], dweight.values[i][k]);
            dbias.values[i][k] += dy[k];
        }
        apply_weights(dy, offset, thread_map, i);
        for (int k = 0; k < VALUES; k++)
            sum = fmaf(dy[k], u[k], sum);
        fragments.dy[i].stay_packed();
        fragments.x[i].stay_packed();
    }
    return sum;
}

__device__ inline void write_dx(const Arguments &args, const RowFragments &fragments, float mean,
                                unsigned row, const ThreadMap &thread_map)
{
    RowBuffer<DTYPE> dx_buffer = {dynamic_shared + PIPELINE_PACKS + WEIGHT_PACKS +
                                  thread_map.block_row * RowBuffer<DTYPE>::PACKS};
    char *to = args.dx.at(row, thread_map);
    bool in_bounds = row < args.inputs.m;

#pragma unroll
    for (int i = 0; i < THREAD_PACKS; i++) {
        float values[VALUES], x[VALUES], added[VALUES];
        if (!in_bounds || !thread_map.has(i))
            continue;
        fragments.dy[i].to_floats(values);
        fragments.x[i].to_floats(x);
        if (DRESIDUAL)
            fragments.dresidual[i].to_floats(added);
        apply_weights(values, args.offset, thread_map, i);
        for (int k = 0; k < VALUES; k++) {
            float centred = fmaf(x[k] * fragments.rstd, -mean, values[k]);
            values[k] =
                DRESIDUAL ? fmaf(centred, fragments.rstd, added[k]) : centred * fragments.rstd;
        }
        if (MISALIGNED)
            dx_buffer.put(Fragment<DTYPE>::from_floats(values), thread_map, i);
        else
            store(reinterpret_cast<Pack *>(to) + thread_map.pack(i), repack<DTYPE>(values));
    }
    if (MISALIGNED) {
        row_threads_sync();
        if (in_bounds)
            dx_buffer.flush(to, thread_map.columns, thread_map);
    }
}

template <Pass PASS> __device__ inline void differentiate(const Arguments &args)
{
    ThreadMap thread_map(blockIdx.x);
    unsigned block_groups = gridDim.x / SEGMENTS, step = block_groups * ROWS_PER_BLOCK;
    RowSum row_sum;
    ColumnSums dweight, dbias;

    prefetch_row(args.inputs, thread_map.block_group * ROWS_PER_BLOCK + thread_map.block_row,
                 thread_map);
    if (PASS == SUM_PASS || DWEIGHT || DBIAS) // row_totals or reduce_partials follows
        launch_dependents();
    await_earlier_kernel();
    Prefetcher<PASS> prefetcher(args.inputs, thread_map,
                                thread_map.block_group * ROWS_PER_BLOCK + thread_map.block_row,
                                step);
    keep_weights(args.weight, thread_map);
#pragma unroll 1
    for (unsigned first = thread_map.block_group * ROWS_PER_BLOCK; first < args.inputs.m;
         first += step) {
        unsigned row = first + thread_map.block_row;
        RowFragments fragments;

        // The shuffle leaves the value as it is. It stops the compiler from keeping every address
        // in a register across iterations, for which misaligned variants have no room.
        if (MISALIGNED)
            thread_map.row_thread = __shfl_sync(~0u, thread_map.row_thread, threadIdx.x % 32);
        prefetcher.take(row, fragments);
        float sum = accumulate(fragments, args.offset, dweight, dbias, thread_map);
        if (!DX)
            continue;
        sum = PASS == APPLY_PASS ? fragments.total : row_sum(sum, thread_map);
        if (PASS != SUM_PASS)
            write_dx(args, fragments, sum * (1.0f / N), row, thread_map);
        else if (thread_map.row_thread == 0)
            args.sums[i64(row) * SEGMENTS + thread_map.segment] = sum;
    }
    await_fetches<0>();
    if (PASS != SUM_PASS && DWEIGHT)
        dweight.write(args.partials + i64(thread_map.block_group) * N, thread_map);
    if (PASS != SUM_PASS && DBIAS)
        dbias.write(args.partials + i64((DWEIGHT ? block_groups : 0) + thread_map.block_group) * N,
                    thread_map);
}

extern "C" __global__ void CLUSTER_DIMS __launch_bounds__(THREADS, 1)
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
