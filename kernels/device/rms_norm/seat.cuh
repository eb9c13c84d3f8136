// Which thread takes which columns. cut.h chooses the numbers.
//
// A row of N elements of DTYPE is cut into PARTS parts. A team of LANES threads takes a part, and
// each of them HELD packs of it. A block of THREADS threads holds one team or several.
#pragma once

#include "pack.cuh"

using i64 = long long;

constexpr int TEAMS = THREADS / LANES;
constexpr int VALUES = PACK_VALUES<DTYPE>;
constexpr int SPAN = LANES * HELD * VALUES;            // the columns that a team has room for
constexpr int LAST_COLUMNS = N - (PARTS - 1LL) * SPAN; // the columns of the last part

static_assert(LANES % 32 == 0 || 32 % LANES == 0, "a team is whole warps, or an even part of one");
static_assert(THREADS % LANES == 0 && THREADS % 32 == 0, "a block is whole teams and whole warps");
static_assert(LAST_COLUMNS > 0 && LAST_COLUMNS <= SPAN, "the parts cover a row, and none is empty");
static_assert(PARTS == 1 || (TEAMS == 1 && LANES >= 32), "a part of a row takes a whole block");

struct Seat {
    int lane = TEAMS == 1 ? threadIdx.x : threadIdx.x % LANES;
    int team = TEAMS == 1 ? 0 : threadIdx.x / LANES;
    unsigned crew, part; // a crew is the blocks that share rows, one for each part
    int columns;

    __device__ explicit Seat(unsigned block)
        : crew(block / PARTS), part(block % PARTS), columns(part == PARTS - 1 ? LAST_COLUMNS : SPAN)
    {
    }

    __device__ i64 first_column() const
    {
        return i64(part) * SPAN;
    }

    // Where the thread's `i`th pack is in the part.
    __device__ int pack(int i) const
    {
        return i * LANES + lane;
    }

    // Whether the part has `count` columns from that pack on. For most `i` this is a constant.
    __device__ bool has(int i, int count = 1) const
    {
        return ((i + 1) * LANES - 1) * VALUES + count <= LAST_COLUMNS ||
               pack(i) * VALUES + count <= columns;
    }

    // Spare threads reread the last pack: ptxas would issue loads with a condition one by one.
    __device__ int clamped(int i) const
    {
        return has(i) ? pack(i) : (columns - 1) / VALUES;
    }
};

// With TEAM_BARRIERS, teams do not wait for each other, but fewer blocks fit a multiprocessor.
__device__ inline void team_sync()
{
    if constexpr (LANES <= 32)
        __syncwarp();
    else if constexpr (TEAM_BARRIERS && TEAMS > 1)
        asm volatile("bar.sync %0, %1;" ::"r"(threadIdx.x / LANES + 1), "n"(LANES) : "memory");
    else
        __syncthreads();
}

// A tensor of TYPE with x's sizes. Unless SLICED, its rows follow each other without gaps.
template <int TYPE> struct Rows {
    char *base;
    i64 inner, outer_stride, inner_stride;

    // There are under 2^31 rows.
    __device__ char *at(unsigned row, const Seat &seat) const
    {
        unsigned outer = SLICED ? row / unsigned(inner) : 0;
        i64 start = SLICED ? outer * outer_stride + (row - outer * unsigned(inner)) * inner_stride
                           : i64(row) * N;

        return base + (start + seat.first_column()) * BYTES<TYPE>;
    }
};

// The arguments that pass_rows() in operands.h adds, as parameters and as a Rows.
#define ROWS_PARAMETERS(name) char *name, i64 name##_inner, i64 name##_outer, i64 name##_step
#define ROWS(name)                                    \
    {                                                 \
        name, name##_inner, name##_outer, name##_step \
    }

// Draws whole packs into L2, which stays coherent with whatever an earlier kernel still writes.
__device__ inline void prefetch(const char *from, unsigned packs)
{
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(
                     from - SHIFTED * shift_of(from)),
                 "r"(packs * unsigned(sizeof(Pack))), "l"(input_policy()));
#endif
}

// Lets the plan's next launch start early. The last launch must not call this: the caller's next
// kernel may be allowed to start early too, and yet never wait for our results.
__device__ inline void launch_dependents()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// A launch may start while the kernel before it is ending. Only prefetch() may touch global memory
// before this.
__device__ inline void await_earlier_kernel()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
