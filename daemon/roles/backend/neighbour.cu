// The neighbour: work on another stream, such as a kernel meets in a real job. A trial runs the
// kernel beside it to expose races and stray writes. Every wait here has a time limit.
#include "daemon/roles/backend/neighbour.h"

__device__ inline uint64_t now_ns()
{
    uint64_t time;

    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

// Counts down a time limit. A long gap between two readings of the clock is another process's turn
// on the GPU, so it counts as no more than GAP_NS.
struct TimeLimit {
    long long left_ns;
    uint64_t seen_ns = now_ns();

    __device__ bool has_time()
    {
        constexpr uint64_t GAP_NS = 200000;
        uint64_t before_ns = seen_ns;

        seen_ns = now_ns();
        left_ns -= min(seen_ns - before_ns, GAP_NS);
        return left_ns > 0;
    }
};

// Fills shared memory with garbage, so that a kernel cannot rely on what its last run left there.
extern "C" __global__ void dirty_shared_memory(unsigned words, unsigned value)
{
    extern __shared__ volatile unsigned memory[];

    for (unsigned i = threadIdx.x; i < words; i += blockDim.x)
        memory[i] = value;
}

// Checks and rewrites its own global and shared memory until it is stopped or its time is up.
extern "C" __global__ void neighbour_run(volatile neighbour_state *state, volatile uint64_t *memory,
                                         uint64_t words, unsigned run, long long limit_ns)
{
    __shared__ volatile uint64_t own[NEIGHBOUR_SHARED_WORDS];
    TimeLimit limit{limit_ns};
    uint64_t step = gridDim.x * blockDim.x;
    uint64_t at = blockIdx.x * blockDim.x + threadIdx.x;
    bool corrupted = false;

    for (unsigned i = threadIdx.x; i < NEIGHBOUR_SHARED_WORDS; i += blockDim.x)
        own[i] = NEIGHBOUR_WORD;
    if (threadIdx.x == 0)
        atomicAdd(const_cast<unsigned *>(&state->arrived), 1);
    while (state->stopped != run && limit.has_time()) {
        for (unsigned i = threadIdx.x; i < NEIGHBOUR_SHARED_WORDS; i += blockDim.x) {
            at = at + step < words ? at + step : (at + step) % words;
            corrupted |= (memory[at] != NEIGHBOUR_WORD) | (own[i] != NEIGHBOUR_WORD);
            memory[at] = NEIGHBOUR_WORD;
        }
    }
    if (corrupted)
        state->corrupted = 1;
}

// Holds its own stream back until all of the neighbour's blocks are running.
extern "C" __global__ void neighbour_await_start(volatile neighbour_state *state, unsigned arrivals,
                                                 long long limit_ns)
{
    TimeLimit limit{limit_ns};

    while (int(state->arrived - arrivals) < 0 && limit.has_time())
        __nanosleep(100);
}

extern "C" __global__ void neighbour_stop(volatile neighbour_state *state, unsigned run)
{
    state->stopped = run;
}
