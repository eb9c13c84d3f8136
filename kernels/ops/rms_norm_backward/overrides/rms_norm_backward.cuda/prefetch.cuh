// Prefetches rows with cp.async, through a pipeline of STAGES stages in shared memory.
#pragma once

#include "row_sum.cuh"

struct Inputs {
    Rows<DY_DTYPE> dy;
    Rows<DTYPE> x, dresidual;
    const float *rstd, *totals;
    unsigned m;
};

// One thread's elements of one row. They are zeros past the row's end, and past the last row.
struct RowFragments {
    Fragment<DY_DTYPE> dy[THREAD_PACKS];
    Fragment<DTYPE> x[THREAD_PACKS], dresidual[THREAD_PACKS];
    float rstd, total;
};

constexpr int STAGE_PACKS = RowBuffer<DY_DTYPE>::PACKS + (1 + DRESIDUAL) * RowBuffer<DTYPE>::PACKS;
constexpr int PIPELINE_PACKS = STAGES * ROWS_PER_BLOCK * STAGE_PACKS;

__device__ inline void prefetch_row(const Inputs &inputs, unsigned row, const ThreadMap &thread_map)
{
    unsigned packs = thread_map.columns / VALUES;

    if (thread_map.row_thread || row >= inputs.m || !packs)
        return;
    prefetch(inputs.dy.at(row, thread_map), packs * Fragment<DY_DTYPE>::PACKS);
    prefetch(inputs.x.at(row, thread_map), packs);
}

template <Pass PASS> class Prefetcher
{
    static constexpr bool ADDS = DRESIDUAL && PASS != SUM_PASS;

    const Inputs &inputs;
    const ThreadMap &thread_map;
    unsigned step;
    int stage = 0;

    __device__ RowBuffer<DY_DTYPE> dy() const
    {
        return {dynamic_shared + (stage * ROWS_PER_BLOCK + thread_map.block_row) * STAGE_PACKS};
    }

    __device__ RowBuffer<DTYPE> x() const
    {
        return {dy().packs + RowBuffer<DY_DTYPE>::PACKS};
    }

    __device__ RowBuffer<DTYPE> dresidual() const
    {
        return {x().packs + RowBuffer<DTYPE>::PACKS};
    }

    // The row's rstd, followed with TWO_PASSES by its total from the first pass.
    __device__ float *row_scalars() const
    {
        __shared__ float stages[STAGES][ROWS_PER_BLOCK][1 + TWO_PASSES];
        return stages[stage][thread_map.block_row];
    }

    __device__ static void fetch_scalar(float *to, const float *from, bool in_bounds)
    {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)),
                     "l"(from), "r"(in_bounds ? 4 : 0)
                     : "memory");
    }

    // Fills the current stage, and goes on to the next.
    __device__ void fetch(unsigned row)
    {
        bool in_bounds = row < inputs.m, near_end = is_near_end(row, inputs.m);
        int columns = in_bounds ? thread_map.columns : 0;

        row = in_bounds ? row : 0;
        dy().fetch(inputs.dy.at(row, thread_map), columns, near_end, thread_map);
        x().fetch(inputs.x.at(row, thread_map), columns, near_end, thread_map);
        if (ADDS)
            dresidual().fetch(inputs.dresidual.at(row, thread_map), columns, near_end, thread_map);
        if (thread_map.row_thread == 0) {
            fetch_scalar(row_scalars(), inputs.rstd + row, in_bounds);
            if (PASS == APPLY_PASS)
                fetch_scalar(row_scalars() + 1, inputs.totals + row, in_bounds);
        }
        commit_fetches();
        stage = stage + 1 < STAGES ? stage + 1 : 0;
    }

  public:
    // These row threads take row `first`, and every `step`th row after it.
    __device__ Prefetcher(const Inputs &inputs, const ThreadMap &thread_map, unsigned first,
                          unsigned step)
        : inputs(inputs), thread_map(thread_map), step(step)
    {
#pragma unroll 1
        for (int i = 0; i < STAGES; i++)
            fetch(first + i * step);
    }

    // Moves `row`, the next in turn, into registers, and starts to refill its stage at once.
    __device__ void take(unsigned row, RowFragments &fragments)
    {
        // Must match fetch(), because a buffer's contents are offset by their source's alignment.
        unsigned source = row < inputs.m ? row : 0;

        await_fetches<STAGES - 1>();
#pragma unroll
        for (int i = 0; i < THREAD_PACKS; i++) {
            fragments.dy[i] = dy().get(inputs.dy.at(source, thread_map), thread_map, i);
            fragments.x[i] = x().get(inputs.x.at(source, thread_map), thread_map, i);
            if (ADDS)
                fragments.dresidual[i] =
                    dresidual().get(inputs.dresidual.at(source, thread_map), thread_map, i);
        }
        fragments.rstd = row_scalars()[0];
        if (PASS == APPLY_PASS)
            fragments.total = row_scalars()[1];
        row_threads_sync();
        fetch(row + STAGES * step);
    }
};
