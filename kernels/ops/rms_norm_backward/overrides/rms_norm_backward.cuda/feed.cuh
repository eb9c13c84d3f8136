// Brings a team its rows ahead of time, through a ring of STAGES stages in shared memory.
#pragma once

#include "row_sum.cuh"

struct Inputs {
    Rows<DY_DTYPE> dy;
    Rows<DTYPE> x, dresidual;
    const float *rstd, *totals;
    unsigned m;
};

// One thread's share of one row. Past the row's end, and past the last row, it is all zeros.
struct Share {
    Group<DY_DTYPE> dy[HELD];
    Group<DTYPE> x[HELD], dresidual[HELD];
    float rstd, total;
};

constexpr int STAGE_PACKS = Window<DY_DTYPE>::PACKS + (1 + DRESIDUAL) * Window<DTYPE>::PACKS;
constexpr int RING_PACKS = STAGES * TEAMS * STAGE_PACKS;

__device__ inline void prefetch_row(const Inputs &inputs, unsigned row, const Seat &seat)
{
    unsigned packs = seat.columns / VALUES;

    if (seat.lane || row >= inputs.m || !packs)
        return;
    prefetch(inputs.dy.at(row, seat), packs * Group<DY_DTYPE>::PACKS);
    prefetch(inputs.x.at(row, seat), packs);
}

template <Pass PASS> class Feed
{
    static constexpr bool ADDS = DRESIDUAL && PASS != SUM_PASS;

    const Inputs &inputs;
    const Seat &seat;
    unsigned step;
    int stage = 0;

    __device__ Window<DY_DTYPE> dy() const
    {
        return {dynamic_shared + (stage * TEAMS + seat.team) * STAGE_PACKS};
    }

    __device__ Window<DTYPE> x() const
    {
        return {dy().packs + Window<DY_DTYPE>::PACKS};
    }

    __device__ Window<DTYPE> dresidual() const
    {
        return {x().packs + Window<DTYPE>::PACKS};
    }

    // The row's rstd, and after it the total from a first pass.
    __device__ float *numbers() const
    {
        __shared__ float ring[STAGES][TEAMS][1 + TWO_PASSES];
        return ring[stage][seat.team];
    }

    __device__ static void fetch_number(float *to, const float *from, bool live)
    {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)),
                     "l"(from), "r"(live ? 4 : 0)
                     : "memory");
    }

    // Fills the current stage, and goes on to the next.
    __device__ void fetch(unsigned row)
    {
        bool live = row < inputs.m, near_end = is_near_end(row, inputs.m);
        int columns = live ? seat.columns : 0;

        row = live ? row : 0;
        dy().fetch(inputs.dy.at(row, seat), columns, near_end, seat);
        x().fetch(inputs.x.at(row, seat), columns, near_end, seat);
        if (ADDS)
            dresidual().fetch(inputs.dresidual.at(row, seat), columns, near_end, seat);
        if (seat.lane == 0) {
            fetch_number(numbers(), inputs.rstd + row, live);
            if (PASS == APPLY_PASS)
                fetch_number(numbers() + 1, inputs.totals + row, live);
        }
        commit_fetches();
        stage = stage + 1 < STAGES ? stage + 1 : 0;
    }

  public:
    // The team's rows are `first`, and every `step`th after it.
    __device__ Feed(const Inputs &inputs, const Seat &seat, unsigned first, unsigned step)
        : inputs(inputs), seat(seat), step(step)
    {
#pragma unroll 1
        for (int i = 0; i < STAGES; i++)
            fetch(first + i * step);
    }

    // Moves the next row, which is `row`, into registers, so that its stage can fill again at once.
    __device__ void take(unsigned row, Share &share)
    {
        // As in fetch(): a window holds nothing before the place of the address that filled it.
        unsigned source = row < inputs.m ? row : 0;

        await_fetches<STAGES - 1>();
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            share.dy[i] = dy().get(inputs.dy.at(source, seat), seat, i);
            share.x[i] = x().get(inputs.x.at(source, seat), seat, i);
            if (ADDS)
                share.dresidual[i] = dresidual().get(inputs.dresidual.at(source, seat), seat, i);
        }
        share.rstd = numbers()[0];
        if (PASS == APPLY_PASS)
            share.total = numbers()[1];
        team_sync();
        fetch(row + STAGES * step);
    }
};
