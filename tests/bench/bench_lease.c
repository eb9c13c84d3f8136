/*
 * The host time of ovd_dispatch, beside that of launching the same kernel by hand. The kernel and
 * its arguments are taken from libovd's own lease, so that both sides surely launch the same.
 */
#include <stdio.h>
#include <string.h>

#include "base/array.h"
#include "base/clock.h"
#include "client/lib/lease/client_leases.h"
#include "tests/bench/measure.h"
#include "tests/bench/subject.h"

#if OVD_HAVE_CUDA
#include "tests/extra_cuda.h"
#endif

#define TIMEOUT_MS 60000
#define ROWS 64
#define ROUNDS 1001
#define ISOLATED_ROUNDS 21

/* The driver queues about a thousand launches before it makes the caller wait. */
#define BATCH 32

/* About the time between a real job's leased launches. libovd records an event behind each. */
#define PAUSE_NS 50000

struct bench {
    struct subject subject;
    bool on_gpu;
    struct ovd_view views[4];
    struct ovd_call call;
    struct ovd_call_result result;

    void *kernel;
    struct ovd_problem problem;
    union ovd_arg args[OVD_MAX_SLOTS];
#if OVD_HAVE_CUDA
    __typeof__(cuLaunchKernel) *launch_kernel;
    CUevent event;
    CUlaunchAttribute early_start;
    CUlaunchConfig config;
    void *parameters[OVD_MAX_SLOTS];
#endif
};

struct contender {
    const char *label;
    void (*call)(struct bench *bench);
};

static void dispatch(struct bench *bench, enum ovd_route route)
{
    if (ovd_dispatch(bench->subject.client, &bench->call, TIMEOUT_MS, &bench->result))
        measure_fail(ovd_last_error());
    if (bench->result.route != route)
        measure_fail(*bench->result.detail ? bench->result.detail : "a call took another route");
}

static void call_leased(struct bench *bench)
{
    dispatch(bench, OVD_LEASED);
}

static void call_isolated(struct bench *bench)
{
    dispatch(bench, OVD_ISOLATED);
}

static void call_declined(struct bench *bench)
{
    bench->call.unwanted = bench->on_gpu ? "rms_norm.cuda" : "rms_norm.host";
    dispatch(bench, OVD_DECLINED);
    bench->call.unwanted = NULL;
}

static void call_directly(struct bench *bench)
{
    ((ovd_host_kernel *)bench->kernel)(bench->args);
}

#if OVD_HAVE_CUDA

static void must(CUresult result)
{
    struct error err;

    if (cuda_check(result, "CUDA", &err))
        measure_fail(err.message);
}

static void launch_plainly(struct bench *bench)
{
    const CUlaunchConfig *config = &bench->config;

    must(bench->launch_kernel(bench->kernel, config->gridDimX, config->gridDimY, config->gridDimZ,
                              config->blockDimX, config->blockDimY, config->blockDimZ,
                              config->sharedMemBytes, config->hStream, bench->parameters, NULL));
}

static void launch_with_attributes(struct bench *bench)
{
    must(cuda.cuLaunchKernelEx(&bench->config, bench->kernel, bench->parameters, NULL));
}

static void launch_with_event(struct bench *bench)
{
    launch_with_attributes(bench);
    must(cuda.cuEventRecord(bench->event, bench->call.stream));
}

static void open_gpu(struct bench *bench)
{
    struct error err;
    CUdevice device;
    CUstream stream;

    if (cuda_open_context(ovd_device_name(bench->subject.client, 0), &device, &stream, &err))
        measure_fail(err.message);
    must(cuda.cuEventCreate(&bench->event, CU_EVENT_DISABLE_TIMING));
    bench->call.gpu = device;
    bench->call.stream = stream;
    bench->launch_kernel = EXTRA_CUDA(cuLaunchKernel);
}

static void configure(struct bench *bench, const struct ovd_launch *launch)
{
    bench->early_start =
        (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                            .value.programmaticStreamSerializationAllowed = 1};
    bench->config = (CUlaunchConfig){launch->grid[0],      launch->grid[1],
                                     launch->grid[2],      launch->block[0],
                                     launch->block[1],     launch->block[2],
                                     launch->shared_bytes, bench->call.stream,
                                     &bench->early_start,  launch->early_start ? 1 : 0};
    for (uint32_t i = 0; i < launch->slot_count; i++) {
        bool by_value = launch->slots[i].kind == OVD_SLOT_LAYOUT;
        bench->parameters[i] = by_value ? (void *)bench->args[i].layout : &bench->args[i];
    }
}

#endif

static void drain(const struct bench *bench)
{
    (void)bench;
#if OVD_HAVE_CUDA
    if (bench->on_gpu)
        must(cuda.cuStreamSynchronize(bench->call.stream));
#endif
}

/* The buffers are only a way to get memory on either back end. */
static void start(struct bench *bench, const char *defaults)
{
    struct subject *subject = &bench->subject;

    subject->sizes[0] = ROWS;
    subject->sizes[1] = 4096;
    subject_start(subject, defaults);
    bench->on_gpu = strcmp(ovd_backend(subject->client), "cuda") == 0;
    bench->call = (struct ovd_call){sizeof bench->call, "rms_norm", bench->views,
                                    ARRAY_COUNT(bench->views), .gpu = OVD_HOST};
    bench->result.size = sizeof bench->result;
#if OVD_HAVE_CUDA
    if (bench->on_gpu)
        open_gpu(bench);
#endif
    for (size_t i = 0; i < ARRAY_COUNT(bench->views); i++) {
        const struct ovd_tensor *tensor = &subject->tensors[i];

        bench->views[i] =
            (struct ovd_view){tensor->name, NULL, tensor->dtype, tensor->rank, tensor->sizes};
        if (ovd_buffer_map(tensor->buffer, &bench->views[i].data))
            measure_fail(ovd_last_error());
    }
    /* A host kernel's own time would hide libovd's. */
    if (!bench->on_gpu) {
        subject->sizes[0] = 1;
        subject->sizes[1] = 16;
    }
}

static void prove(struct bench *bench, enum ovd_route route)
{
    bench->call.flags = OVD_CALL_WAIT;
    dispatch(bench, route);
    bench->call.flags = 0;
}

static void copy_launch(struct bench *bench)
{
    const struct lease *lease =
        (struct lease *)lru_table_newest(&bench->subject.client->leases->cache);
    struct plan_memory memory = {0};

    for (size_t i = 0; i < ARRAY_COUNT(bench->views); i++)
        memory.operands[lease->tensors[i].index] = bench->views[i].data;
    bench->kernel = lease->kernels[0];
    bench->problem = lease->problem;
    plan_bind(&lease->plan.launches[0], &bench->problem, &memory, bench->args);
#if OVD_HAVE_CUDA
    configure(bench, &lease->plan.launches[0]);
#endif
}

static double time_batch(struct bench *bench, void (*call)(struct bench *), int calls)
{
    drain(bench);

    uint64_t started_ns = clock_now_ns();
    for (int i = 0; i < calls; i++)
        call(bench);
    return (double)(clock_now_ns() - started_ns) / 1000 / calls;
}

static double time_back_to_back(struct bench *bench, void (*call)(struct bench *))
{
    return time_batch(bench, call, BATCH);
}

static double time_after_pause(struct bench *bench, void (*call)(struct bench *))
{
    drain(bench);
    for (uint64_t until_ns = clock_now_ns() + PAUSE_NS; clock_now_ns() < until_ns;)
        continue;
    return time_batch(bench, call, 1);
}

static double time_until_drained(struct bench *bench, void (*call)(struct bench *))
{
    drain(bench);

    uint64_t started_ns = clock_now_ns();
    time_batch(bench, call, BATCH);
    drain(bench);
    return (double)(clock_now_ns() - started_ns) / 1000 / BATCH;
}

static double report(const char *label, double *times, size_t count)
{
    double median = measure_quantile(times, count, 0.5);

    printf("%-36s %9.3f %9.3f %9.3f\n", label, median, measure_quantile(times, count, 0.1),
           measure_quantile(times, count, 0.9));
    return median;
}

/* Gives what a lease adds to the first of the bare calls. */
static double compare(struct bench *bench, const char *heading,
                      double (*time)(struct bench *bench, void (*call)(struct bench *)))
{
    static double times[5][ROUNDS];
    struct contender contenders[5] = {{"ovd_dispatch, declined", call_declined},
                                      {"ovd_dispatch, leased", call_leased},
                                      {"the kernel, called directly", call_directly}};
    double medians[5];
    int count = 3;

#if OVD_HAVE_CUDA
    if (bench->on_gpu) {
        contenders[2] = (struct contender){"cuLaunchKernel", launch_plainly};
        contenders[count++] =
            (struct contender){"cuLaunchKernelEx, same attributes", launch_with_attributes};
        contenders[count++] =
            (struct contender){"cuLaunchKernelEx and cuEventRecord", launch_with_event};
    }
#endif
    printf("%-36s %9s %9s %9s\n", heading, "median", "p10", "p90");
    for (int round = 0; round < ROUNDS; round++)
        for (int i = 0; i < count; i++)
            times[i][round] = time(bench, contenders[i].call);
    for (int i = count - 1; i >= 0; i--)
        medians[i] = report(contenders[i].label, times[i], ROUNDS);
    return medians[1] - medians[2];
}

static void time_new_counts(struct bench *bench)
{
    double times[ROWS / 2 - 1];

    bench->subject.sizes[0] = ROWS;
    prove(bench, OVD_LEASED);
    for (size_t i = 0; i < ARRAY_COUNT(times); i++) {
        bench->subject.sizes[0]--;
        times[i] = time_batch(bench, call_leased, 1);
    }
    report("ovd_dispatch, a new token count", times, ARRAY_COUNT(times));
}

static void time_isolated(struct bench *bench)
{
    double times[ISOLATED_ROUNDS];

    prove(bench, OVD_ISOLATED);
    for (int round = 0; round < ISOLATED_ROUNDS; round++)
        times[round] = time_batch(bench, call_isolated, BATCH);
    report("ovd_dispatch, isolated", times, ISOLATED_ROUNDS);
}

int main(void)
{
    static struct bench bench;
    struct subject *subject = &bench.subject;

    start(&bench, "allow_slower: yes");
    prove(&bench, OVD_LEASED);
    copy_launch(&bench);
    printf("The host time of a bf16 rms_norm of %d x %d, with weight and rstd. Times in us.\n",
           (int)subject->sizes[0], (int)subject->sizes[1]);

    double added_us = compare(&bench, "calls in a row", time_back_to_back);
    if (bench.on_gpu)
        compare(&bench, "calls in a row, with the GPU's time", time_until_drained);
    /* Last, so that libovd has made all the events that it will reuse. */
    double added_after_pause_us = compare(&bench, "one call, after a pause", time_after_pause);
    time_new_counts(&bench);
    drain(&bench);
    subject_stop(subject);

    start(&bench, "allow_slower: yes, run: isolated");
    time_isolated(&bench);
    subject_stop(subject);
    subject_forget(subject);
    printf("A lease adds %.3f us to %s, and %.3f us after a pause.\n", added_us,
           bench.on_gpu ? "cuLaunchKernel" : "a direct call", added_after_pause_us);
    return 0;
}
