// Maps threads to the columns of a row. partition.h chooses the numbers.
//
// A row of N elements of DTYPE is split into SEGMENTS segments. ROW_THREADS threads, the row
// threads, take one segment, and each holds THREAD_PACKS packs of it. A block of THREADS threads
// works on one segment, or on ROWS_PER_BLOCK whole rows.
#pragma once

#include "pack.cuh"

using i64 = long long;

constexpr int ROWS_PER_BLOCK = THREADS / ROW_THREADS;
constexpr int VALUES = PACK_VALUES<DTYPE>;
constexpr int SEGMENT_COLUMNS = ROW_THREADS * THREAD_PACKS * VALUES; // in a full segment
constexpr int LAST_COLUMNS = N - (SEGMENTS - 1LL) * SEGMENT_COLUMNS; // in the last segment

static_assert(ROW_THREADS % 32 == 0 || 32 % ROW_THREADS == 0,
              "row threads are whole warps, or divide one");
static_assert(THREADS % ROW_THREADS == 0 && THREADS % 32 == 0,
              "a block is whole rows and whole warps");
static_assert(LAST_COLUMNS > 0 && LAST_COLUMNS <= SEGMENT_COLUMNS,
              "the segments cover a row, and none is empty");
static_assert(SEGMENTS == 1 || (ROWS_PER_BLOCK == 1 && ROW_THREADS >= 32),
              "a segment of a row takes a whole block");

struct ThreadMap {
    int row_thread = ROWS_PER_BLOCK == 1 ? threadIdx.x : threadIdx.x % ROW_THREADS;
    int block_row = ROWS_PER_BLOCK == 1 ? 0 : threadIdx.x / ROW_THREADS;
    unsigned block_group, segment; // a block group shares rows, with a block for each segment
    int columns;

    __device__ explicit ThreadMap(unsigned block)
        : block_group(block / SEGMENTS), segment(block % SEGMENTS),
          columns(segment == SEGMENTS - 1 ? LAST_COLUMNS : SEGMENT_COLUMNS)
    {
    }

    __device__ i64 first_column() const
    {
        return i64(segment) * SEGMENT_COLUMNS;
    }

    // The index within the segment of the thread's `i`th pack.
    __device__ int pack(int i) const
    {
        return i * ROW_THREADS + row_thread;
    }

    // Whether the segment has `count` columns from the `i`th pack on. Constant for most `i`.
    __device__ bool has(int i, int count = 1) const
    {
        return ((i + 1) * ROW_THREADS - 1) * VALUES + count <= LAST_COLUMNS ||
               pack(i) * VALUES + count <= columns;
    }

    // Threads past the end reread the last pack, since ptxas would serialise predicated loads.
    __device__ int clamped(int i) const
    {
        return has(i) ? pack(i) : (columns - 1) / VALUES;
    }
};

// Synchronises the threads of one row. With NAMED_BARRIERS, a block's rows do not wait for each
// other, but fewer blocks fit on an SM.
__device__ inline void row_threads_sync()
{
    if constexpr (ROW_THREADS <= 32)
        __syncwarp();
    else if constexpr (NAMED_BARRIERS && ROWS_PER_BLOCK > 1)
        asm volatile("bar.sync %0, %1;" ::"r"(threadIdx.x / ROW_THREADS + 1), "n"(ROW_THREADS)
                     : "memory");
    else
        __syncthreads();
}

// A tensor of TYPE with x's sizes. Unless STRIDED, there are no gaps between its rows.
template <int TYPE> struct Rows {
    char *base;
    i64 inner, outer_stride, inner_stride;

    // The address of the thread's segment of a row. The planner declines 2^31 rows or more.
    __device__ char *at(unsigned row, const ThreadMap &thread_map) const
    {
        unsigned outer = STRIDED ? row / unsigned(inner) : 0;
        i64 start = STRIDED ? outer * outer_stride + (row - outer * unsigned(inner)) * inner_stride
                            : i64(row) * N;

        return base + (start + thread_map.first_column()) * BYTES<TYPE>;
    }
};

// Declares the arguments that pass_rows() in operands.h passes, and makes a Rows from them.
#define ROWS_PARAMETERS(name) char *name, i64 name##_inner, i64 name##_outer, i64 name##_step
#define ROWS(name)                                    \
    {                                                 \
        name, name##_inner, name##_outer, name##_step \
    }

// Prefetches packs into L2. That is safe while an earlier kernel still writes, as L2 is coherent.
__device__ inline void prefetch(const char *from, unsigned packs)
{
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(
                     from - MISALIGNED * misalignment(from)),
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

// A launch may start while the previous kernel is finishing. Before this wait, only prefetch() may
// touch global memory.
__device__ inline void await_earlier_kernel()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
