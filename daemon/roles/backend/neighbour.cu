// Another stream's work, as a kernel meets it in a real job. Every wait here has a time limit.
#include "daemon/roles/backend/neighbour.h"

__device__ inline uint64_t now_ns()
{
    uint64_t time;

    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

// Counts down a lifetime. A long gap is another process's turn on the GPU, and does not count.
struct Life {
    long long left_ns;
    uint64_t seen_ns = now_ns();

    __device__ bool goes_on()
    {
        constexpr uint64_t GAP_NS = 200000;
        uint64_t before_ns = seen_ns;

        seen_ns = now_ns();
        left_ns -= min(seen_ns - before_ns, GAP_NS);
        return left_ns > 0;
    }
};

// Leaves values in shared memory that no kernel's own last run would have.
extern "C" __global__ void litter(unsigned words, unsigned value)
{
    extern __shared__ volatile unsigned memory[];

    for (unsigned i = threadIdx.x; i < words; i += blockDim.x)
        memory[i] = value;
}

extern "C" __global__ void graze(volatile neighbourhood *place, volatile uint64_t *pasture,
                                 uint64_t words, unsigned visit, long long life_ns)
{
    __shared__ volatile uint64_t own[NEIGHBOUR_SHARED_WORDS];
    Life life{life_ns};
    uint64_t step = gridDim.x * blockDim.x;
    uint64_t at = blockIdx.x * blockDim.x + threadIdx.x;
    bool harmed = false;

    for (unsigned i = threadIdx.x; i < NEIGHBOUR_SHARED_WORDS; i += blockDim.x)
        own[i] = PASTURE_WORD;
    if (threadIdx.x == 0)
        atomicAdd(const_cast<unsigned *>(&place->arrived), 1);
    while (place->dismissed != visit && life.goes_on()) {
        for (unsigned i = threadIdx.x; i < NEIGHBOUR_SHARED_WORDS; i += blockDim.x) {
            at = at + step < words ? at + step : (at + step) % words;
            harmed |= (pasture[at] != PASTURE_WORD) | (own[i] != PASTURE_WORD);
            pasture[at] = PASTURE_WORD;
        }
    }
    if (harmed)
        place->harmed = 1;
}

// Holds its stream back until the neighbour is on the multiprocessors.
extern "C" __global__ void await(volatile neighbourhood *place, unsigned arrivals,
                                 long long life_ns)
{
    Life life{life_ns};

    while (int(place->arrived - arrivals) < 0 && life.goes_on())
        __nanosleep(100);
}

extern "C" __global__ void dismiss(volatile neighbourhood *place, unsigned visit)
{
    place->dismissed = visit;
}
