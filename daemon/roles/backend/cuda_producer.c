#include "daemon/roles/backend/cuda_producer.h"

#include "daemon/roles/backend/producer.h"

#define THREADS 1024
#define FAST_BLOCKS 256
/* Few enough to leave most multiprocessors wholly to the kernel under test. */
#define SLOW_BLOCKS 32

extern const char producer_image[];

static CUfunction flip_late;

int cuda_producer_open(struct error *err)
{
    CUmodule module;
    CUresult result = cuda.cuModuleLoadData(&module, producer_image);

    if (!result)
        result = cuda.cuModuleGetFunction(&flip_late, module, "flip_late");
    return cuda_check(result, "loading the slow producer", err);
}

static CUresult flip(const struct produced_memory *memory, long long delay_cycles, CUstream stream)
{
    CUlaunchConfig config = {
        delay_cycles ? SLOW_BLOCKS : FAST_BLOCKS, 1, 1, THREADS, 1, 1, .hStream = stream};

    return cuda.cuLaunchKernelEx(&config, flip_late, (void *[]){(void *)memory, &delay_cycles},
                                 NULL);
}

CUresult cuda_producer_launch(const struct execution *execution,
                              const CUfunction kernels[OVD_MAX_LAUNCHES],
                              const struct plan_memory *memory, CUstream stream)
{
    const struct producer *producer = execution->producer;
    struct ovd_plan one = {.launch_count = 1};
    CUresult result = CUDA_SUCCESS;

    for (uint32_t i = 0; !result && i < execution->plan->launch_count; i++) {
        const struct produced_memory *produced =
            i ? &producer->before_later : &producer->before_first;
        CUfunction kernel[OVD_MAX_LAUNCHES] = {kernels[i]};

        one.launches[0] = execution->plan->launches[i];
        if (one.launches[0].early_start && !(i && producer->first_only)) {
            result = flip(produced, 0, stream);
            result = result ? result : flip(produced, producer->delay_cycles, stream);
        }
        result = result ? result : cuda_launch(&one, kernel, execution->problem, memory, stream);
    }
    return result;
}
