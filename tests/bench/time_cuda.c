/* Replays a graph of calls between two events. The calls take turns among sets of tensors. */
#include <math.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "kernels/check/random.h"
#include "kernels/launch/cuda_launch.h"
#include "tests/bench/measure.h"
#include "tests/bench/timing.h"
#include "tests/extra_cuda.h"

#define CALLS 16
/* A graph of slow calls has only as many as fit in this time, but two at least. */
#define GRAPH_US 15000
/* Sets are added until they hold this much, which is many times any L2 cache. */
#define WORKING_SET_BYTES (UINT64_C(1) << 30)

static CUstream stream;
static CUevent started, ended;

static void must(CUresult result)
{
    struct error err;

    if (cuda_check(result, "CUDA", &err))
        measure_fail(err.message);
}

static void open_device(const char *uuid)
{
    struct error err;
    CUdevice device;

    if (cuda_open_context(uuid, &device, &stream, &err))
        measure_fail(err.message);
    must(cuda.cuEventCreate(&started, 0));
    must(cuda.cuEventCreate(&ended, 0));
}

static double us_since_start(void)
{
    float ms;

    must(cuda.cuEventRecord(ended, stream));
    must(cuda.cuStreamSynchronize(stream));
    must(cuda.cuEventElapsedTime(&ms, started, ended));
    return ms * 1000.0;
}

static void begin_capture(void)
{
    must(cuda.cuStreamSynchronize(stream));
    must(EXTRA_CUDA(cuStreamBeginCapture)(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
}

static double replay_capture(int calls, int rest_ms)
{
    double times[TIMING_REPEATS];
    CUgraphExec replay;
    CUgraph graph;

    must(EXTRA_CUDA(cuStreamEndCapture)(stream, &graph));
    must(EXTRA_CUDA(cuGraphInstantiateWithFlags)(&replay, graph, 0));
    __typeof__(cuGraphLaunch) *launch = EXTRA_CUDA(cuGraphLaunch);
    must(launch(replay, stream));
    for (int i = 0; i < TIMING_REPEATS; i++) {
        if (rest_ms)
            usleep((useconds_t)rest_ms * 1000);
        must(cuda.cuEventRecord(started, stream));
        must(launch(replay, stream));
        times[i] = us_since_start() / calls;
    }
    must(EXTRA_CUDA(cuGraphExecDestroy)(replay));
    must(EXTRA_CUDA(cuGraphDestroy)(graph));
    return measure_quantile(times, TIMING_REPEATS, 0.5);
}

static int sets_for(uint64_t bytes)
{
    uint64_t sets = WORKING_SET_BYTES / (bytes + 1) + 1;

    return sets < CALLS ? (int)sets : CALLS;
}

static CUmodule load(const struct subject *subject)
{
    CUmodule module;
    struct stat info;

    if (subject->code_fd < 0) {
        must(cuda.cuModuleLoadData(&module, subject->call->op->reference[BACKEND_CUDA].cuda_image));
        return module;
    }
    if (fstat(subject->code_fd, &info))
        measure_fail("cannot read the code");

    void *image = mmap(NULL, (size_t)info.st_size, PROT_READ, MAP_PRIVATE, subject->code_fd, 0);
    must(cuda.cuModuleLoadData(&module, image));
    munmap(image, (size_t)info.st_size);
    return module;
}

static void *upload(const void *data, uint64_t bytes)
{
    CUdeviceptr address = 0;

    if (bytes)
        must(cuda.cuMemAlloc(&address, bytes));
    if (bytes && data)
        must(cuda.cuMemcpyHtoDAsync(address, data, bytes, stream));
    return cuda_pointer(address);
}

static void download(const struct subject *subject, const struct plan_memory *memory)
{
    for (int i = 0; i < subject->call->op->operand_count; i++) {
        uint64_t bytes = call_operand_bytes(&subject->call->problem.operands[i]);
        if (bytes && subject->call->op->operands[i].output)
            must(cuda.cuMemcpyDtoHAsync(subject->data->now[i], (CUdeviceptr)memory->operands[i],
                                        bytes, stream));
    }
    must(cuda.cuStreamSynchronize(stream));
}

static double time_plan(const struct subject *subject, void (*check)(const struct subject *))
{
    const struct ovd_problem *problem = &subject->call->problem;
    struct plan_memory memory[CALLS];
    CUfunction kernels[OVD_MAX_LAUNCHES];
    CUmodule module = load(subject);
    uint64_t bytes[OVD_MAX_OPERANDS], total = 0;
    struct error err;

    for (int i = 0; i < OVD_MAX_OPERANDS; i++)
        total += bytes[i] =
            call_replaced_by(problem, i) < 0 ? call_operand_bytes(&problem->operands[i]) : 0;
    int sets = subject->once ? 1 : sets_for(total);
    for (int set = 0; set < sets; set++) {
        memory[set].workspace = upload(NULL, (uint64_t)subject->plan->workspace_bytes);
        for (int i = 0; i < OVD_MAX_OPERANDS; i++)
            memory[set].operands[i] = upload(subject->data->now[i], bytes[i]);
        call_share_addresses(problem, memory[set].operands);
    }
    if (cuda_launch_prepare(module, subject->plan, kernels, &err))
        measure_fail(err.message);

    must(cuda.cuEventRecord(started, stream));
    must(cuda_launch(subject->plan, kernels, problem, memory, stream));
    double us = us_since_start();
    download(subject, memory);
    check(subject);

    if (!subject->once) {
        int calls = (int)fmax(2, fmin(CALLS, GRAPH_US / us));
        begin_capture();
        for (int call = 0; call < calls; call++)
            must(cuda_launch(subject->plan, kernels, problem, &memory[call % sets], stream));
        us = replay_capture(calls, subject->rest_ms);
    }
    for (int set = 0; set < sets; set++) {
        cuda.cuMemFree((CUdeviceptr)memory[set].workspace);
        for (int i = 0; i < OVD_MAX_OPERANDS; i++) {
            if (bytes[i])
                cuda.cuMemFree((CUdeviceptr)memory[set].operands[i]);
        }
    }
    cuda.cuModuleUnload(module);
    return us;
}

/* Not in a graph, where the driver hands a large copy to the slower copy engines. */
static double time_copy(uint64_t bytes)
{

    static float noise[1 << 22];
    double times[TIMING_REPEATS];
    CUdeviceptr from = (CUdeviceptr)upload(NULL, 2 * bytes);

    for (size_t i = 0; i < sizeof noise / sizeof *noise; i++)
        noise[i] = random_uniform(1, i);
    for (uint64_t at = 0; at + sizeof noise <= bytes; at += sizeof noise)
        must(cuda.cuMemcpyHtoDAsync(from + at, noise, sizeof noise, stream));
    for (int i = 0; i < TIMING_REPEATS; i++) {
        must(cuda.cuMemcpyDtoDAsync(from + bytes, from, bytes, stream));
        must(cuda.cuEventRecord(started, stream));
        for (int call = 0; call < CALLS; call++)
            must(cuda.cuMemcpyDtoDAsync(from + bytes, from, bytes, stream));
        times[i] = us_since_start() / CALLS;
    }
    cuda.cuMemFree(from);
    return measure_quantile(times, TIMING_REPEATS, 0.5);
}

const struct timing timing_cuda = {open_device, time_plan, time_copy};
