// rms_norm with each row held in registers, so that x is read once and y written once.
//
// DTYPE is x's dtype and OUT_DTYPE y's. WEIGHT and BIAS are dtypes, or 0 if absent. RESIDUAL says
// that there is a residual, OFFSET that weight_offset is not zero, and ROUND is
// round_before_weight. thread_map.cuh explains the other definitions.
//
// No code depends on the number of rows, so a row's result does not either. An element is written
// only after it has been read, so the op can run in place.
#define NAMED_BARRIERS 0
#include "row_sum.cuh"

// Rows are staged in shared memory if threads cannot access their own columns in whole sectors.
constexpr bool STAGED = MISALIGNED || OUT_DTYPE != DTYPE;
constexpr int ROW_PACKS = RowBuffer<OUT_DTYPE>::PACKS + RESIDUAL * RowBuffer<DTYPE>::PACKS;

constexpr int LOADED = THREAD_PACKS * (1 + RESIDUAL);
constexpr int WEIGHT_WIDTH = Fragment<or_dtype(WEIGHT)>::PACKS;
constexpr bool WEIGHT_FIRST = STAGED ? THREAD_PACKS * WEIGHT_WIDTH <= 4 : LOADED <= 2;

// Speed depends on the bytes that an SM has in flight, and so on its occupancy. These are about the
// fewest registers that each variant needs in order not to spill.
constexpr bool PLAIN = WEIGHT_WIDTH == 1 && !BIAS && !STRIDED;
constexpr bool TWO_LARGE_BLOCKS_FIT = THREADS > 256 && PLAIN && (__CUDA_ARCH__ >= 900);
constexpr int REGISTERS_FOR_8_PACKS = TWO_LARGE_BLOCKS_FIT                    ? 64
                                      : STRIDED && BIAS && (WEIGHT_WIDTH > 1) ? 96
                                                                              : 80;
constexpr int REGISTERS = STAGED || MISALIGNED_VECTORS ? (LOADED <= 2   ? 64
                                                          : LOADED <= 4 ? 96
                                                                        : 128)
                          : LOADED <= 2                ? (PLAIN ? 40 : 56)
                          : LOADED <= 4                ? 64
                          : LOADED <= 8                ? REGISTERS_FOR_8_PACKS
                                                       : 128;
constexpr int RESIDENT_WARPS = 16384 / (32 * REGISTERS) * 4; // each of four SM partitions
constexpr int RESIDENT = RESIDENT_WARPS / (THREADS / 32);

struct Arguments {
    Rows<DTYPE> x, residual, residual_out;
    Rows<OUT_DTYPE> y;
    const char *weight, *bias;
    float *rstd, *sums, *totals;
    float eps, offset;
    unsigned m;
};

// One thread's elements of one row.
class ThreadRow
{
    const Arguments &args;
    const ThreadMap &thread_map;
    unsigned row;
    bool in_bounds; // threads past the last row still take part in shuffles and barriers
    Fragment<DTYPE> h[THREAD_PACKS];
    Fragment<or_dtype(WEIGHT)> weights[THREAD_PACKS];

    // y reuses x's buffer, and residual_out the residual's.
    template <int TYPE> __device__ RowBuffer<TYPE> buffer(bool of_residual) const
    {
        return {dynamic_shared + thread_map.block_row * ROW_PACKS +
                of_residual * RowBuffer<OUT_DTYPE>::PACKS};
    }

    template <int TYPE>
    __device__ void put(const Rows<TYPE> &rows, bool of_residual, const Fragment<TYPE> &fragment,
                        int i)
    {
        if (STAGED)
            buffer<TYPE>(of_residual).put(fragment, thread_map, i);
        else if (in_bounds && thread_map.has(i))
            store(reinterpret_cast<Pack *>(rows.at(row, thread_map)) + thread_map.pack(i),
                  fragment.packs[0]);
    }

    __device__ Fragment<DTYPE> get(const char *from, bool of_residual, int i) const
    {
        if (STAGED)
            return buffer<DTYPE>(of_residual).get(from, thread_map, i);
        return {load_once(reinterpret_cast<const Pack *>(from) + thread_map.clamped(i))};
    }

    __device__ void fetch_weights(int i)
    {
        if constexpr (WEIGHT != 0)
            weights[i] = load_columns<or_dtype(WEIGHT)>(args.weight, thread_map, i);
    }

    __device__ void fetch_first_weights()
    {
#pragma unroll
        for (int i = 0; WEIGHT_FIRST && i < THREAD_PACKS; i++)
            fetch_weights(i);
    }

  public:
    __device__ ThreadRow(const Arguments &args, const ThreadMap &thread_map)
        : args(args), thread_map(thread_map),
          row(thread_map.block_group * ROWS_PER_BLOCK + thread_map.block_row),
          in_bounds(ROWS_PER_BLOCK == 1 || row < args.m)
    {
        row = in_bounds ? row : args.m - 1;
    }

    // Loads h from `x`. With ADD, h is x + residual, and is also written to residual_out.
    template <bool ADD> __device__ void read(const Rows<DTYPE> &x)
    {
        const char *from = x.at(row, thread_map), *residual = args.residual.at(row, thread_map);
        Fragment<DTYPE> added[THREAD_PACKS];

        if (STAGED) {
            bool near_end = is_near_end(row, args.m);
            buffer<DTYPE>(false).fetch(from, thread_map.columns, near_end, thread_map);
            if (ADD)
                buffer<DTYPE>(true).fetch(residual, thread_map.columns, near_end, thread_map);
            commit_fetches();
            fetch_first_weights();
            await_fetches<0>();
        }
#pragma unroll
        for (int i = 0; i < THREAD_PACKS; i++) {
            h[i] = get(from, false, i);
            if (ADD)
                added[i] = get(residual, true, i);
        }
        if (!STAGED)
            fetch_first_weights();
#pragma unroll
        for (int i = 0; ADD && i < THREAD_PACKS; i++) {
            float values[VALUES], more[VALUES];
            h[i].to_floats(values);
            added[i].to_floats(more);
            for (int k = 0; k < VALUES; k++)
                values[k] += more[k];
            h[i] = Fragment<DTYPE>::from_floats(values);
        }
        if (STAGED)
            row_threads_sync();
#pragma unroll
        for (int i = 0; ADD && i < THREAD_PACKS; i++)
            put(args.residual_out, true, h[i], i);
    }

    __device__ float squares()
    {
        float values[VALUES], sum = 0;

#pragma unroll
        for (int i = 0; i < THREAD_PACKS; i++) {
            float with_pack = sum;
            h[i].to_floats(values);
            for (float value : values)
                with_pack = fmaf(value, value, with_pack);
            sum = STAGED || thread_map.has(i) ? with_pack : sum;
            h[i].stay_packed();
        }
        return sum;
    }

    __device__ void write_y(float scale)
    {
#pragma unroll
        for (int i = 0; i < THREAD_PACKS; i++) {
            float values[VALUES], factors[VALUES], biases[VALUES];
            // Without a barrier, ptxas starts every load of this loop at once, and then spills.
            if (THREAD_PACKS > 4 && (BIAS || (STAGED && i % 2 == 0)))
                __syncwarp();
            if (!in_bounds || !thread_map.has(i))
                continue;
            if (!WEIGHT_FIRST)
                fetch_weights(i);
            if constexpr (BIAS != 0)
                load_columns<or_dtype(BIAS)>(args.bias, thread_map, i).to_floats(biases);
            h[i].to_floats(values);
            for (float &value : values)
                value = __fmul_rn(value, scale);
            if (ROUND)
                Fragment<DTYPE>::from_floats(values).to_floats(values);
            if (WEIGHT)
                weights[i].to_floats(factors);
            for (int k = 0; k < VALUES; k++) {
                float factor = !WEIGHT ? 1 : OFFSET ? factors[k] + args.offset : factors[k];
                values[k] = BIAS ? fmaf(values[k], factor, biases[k]) : values[k] * factor;
            }
            put(args.y, false, Fragment<OUT_DTYPE>::from_floats(values), i);
        }
    }

    __device__ void flush(bool y, bool residual_out) const
    {
        if (!STAGED)
            return;
        row_threads_sync();
        if (in_bounds && residual_out)
            buffer<DTYPE>(true).flush(args.residual_out.at(row, thread_map), thread_map.columns,
                                      thread_map);
        if (in_bounds && y)
            buffer<OUT_DTYPE>(false).flush(args.y.at(row, thread_map), thread_map.columns,
                                           thread_map);
    }
};

// With narrow rows, rstd is a large share of the traffic, so a block writes it in whole sectors.
__device__ inline void write_rstd(const Arguments &args, const ThreadMap &thread_map, float scale)
{
    unsigned first = thread_map.block_group * ROWS_PER_BLOCK;

    if constexpr (ROW_THREADS <= 32) {
        __shared__ float scales[ROWS_PER_BLOCK];
        if (thread_map.row_thread == 0)
            scales[thread_map.block_row] = scale;
        __syncthreads();
        if (threadIdx.x < ROWS_PER_BLOCK && first + threadIdx.x < args.m)
            args.rstd[first + threadIdx.x] = scales[threadIdx.x];
    } else if (thread_map.row_thread == 0 && thread_map.segment == 0 &&
               first + thread_map.block_row < args.m) {
        args.rstd[first + thread_map.block_row] = scale;
    }
}

// Prefetches x into L2 while the previous kernel finishes. Each of the first `prefetch_blocks`
// blocks fetches two blocks' worth.
__device__ inline void prefetch_x(const char *x, i64 prefetch_blocks)
{
    constexpr int PACKS = 2 * ROWS_PER_BLOCK * (i64(N) / SEGMENTS / VALUES);

    if (!STRIDED && PACKS && threadIdx.x == 0 && blockIdx.x < prefetch_blocks)
        prefetch(x + blockIdx.x * PACKS * sizeof(Pack), PACKS);
}

template <Pass PASS> __device__ inline void normalise(const Arguments &args)
{
    // The second pass goes backwards, to start with what the first has left in L2.
    ThreadMap thread_map(PASS == APPLY_PASS ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    ThreadRow thread_row(args, thread_map);
    RowSum row_sum;
    constexpr bool ADD = RESIDUAL && PASS != APPLY_PASS;

    if (PASS == SUM_PASS)
        launch_dependents();
    await_earlier_kernel();
    thread_row.read<ADD>(RESIDUAL && !ADD ? args.residual_out : args.x);

    float total = PASS == APPLY_PASS ? args.totals[thread_map.block_group]
                                     : row_sum(thread_row.squares(), thread_map);
    float scale = rsqrtf(fmaf(total, 1.0f / N, args.eps));
    if (PASS != SUM_PASS)
        thread_row.write_y(scale);
    else if (thread_map.row_thread == 0)
        args.sums[blockIdx.x] = total;
    thread_row.flush(PASS != SUM_PASS, ADD);
    if (PASS != SUM_PASS && args.rstd)
        write_rstd(args, thread_map, scale);
}

extern "C" __global__ void CLUSTER_DIMS __launch_bounds__(THREADS, RESIDENT)
    rms_norm(ROWS_PARAMETERS(x), ROWS_PARAMETERS(residual), ROWS_PARAMETERS(residual_out),
             ROWS_PARAMETERS(y), const char *weight, const char *bias, float *rstd, float eps,
             float offset, i64 m, i64 prefetch_blocks, i64 pass, float *sums, float *totals)
{
    Arguments args = {
        ROWS(x), ROWS(residual), ROWS(residual_out), ROWS(y), weight, bias, rstd, sums, totals,
        eps,     offset,         unsigned(m)};

    prefetch_x(x, prefetch_blocks);
    if constexpr (!TWO_PASSES)
        normalise<ONLY_PASS>(args);
    else if (pass == SUM_PASS)
        normalise<SUM_PASS>(args);
    else
        normalise<APPLY_PASS>(args);
}
