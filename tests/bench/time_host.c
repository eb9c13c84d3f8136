#include <dlfcn.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/clock.h"
#include "daemon/roles/role.h"
#include "kernels/contract/plan.h"
#include "tests/bench/measure.h"
#include "tests/bench/timing.h"

static double time_plan(const struct subject *subject, void (*check)(const struct subject *))
{
    const struct ovd_plan *plan = subject->plan;
    struct plan_memory memory = {.workspace = alloc_zeroed((size_t)plan->workspace_bytes, 1)};
    double times[TIMING_REPEATS];
    void *code = NULL;
    struct error err;
    int fd = subject->code_fd < 0 ? -1 : dup(subject->code_fd);

    if (fd >= 0 && role_load_code(fd, &code, &err))
        measure_fail(err.message);
    memcpy(memory.operands, subject->data->now, sizeof memory.operands);
    int repeats = subject->once ? 1 : TIMING_REPEATS;
    for (int repeat = 0; repeat < repeats; repeat++) {
        uint64_t started_ns = clock_now_ns();
        for (uint32_t i = 0; i < plan->launch_count; i++) {
            ovd_host_kernel *kernel = code
                                          ? (ovd_host_kernel *)dlsym(code, plan->launches[i].kernel)
                                          : subject->call->op->reference[BACKEND_HOST].host_kernel;
            union ovd_arg args[OVD_MAX_SLOTS];
            plan_bind(&plan->launches[i], &subject->call->problem, &memory, args);
            kernel(args);
        }
        times[repeat] = (double)(clock_now_ns() - started_ns) / 1000;
        if (repeat == 0)
            check(subject);
    }
    if (code)
        role_unload_code(fd, code);
    free(memory.workspace);
    return measure_quantile(times, (size_t)repeats, 0.5);
}

static double time_copy(uint64_t bytes)
{
    char *memory = memset(alloc_zeroed(2, bytes), 1, 2 * bytes);
    double times[TIMING_REPEATS];

    for (int repeat = 0; repeat < TIMING_REPEATS; repeat++) {
        uint64_t started_ns = clock_now_ns();
        memcpy(memory + bytes, memory, bytes);
        times[repeat] = (double)(clock_now_ns() - started_ns) / 1000;
    }
    free(memory);
    return measure_quantile(times, TIMING_REPEATS, 0.5);
}

const struct timing timing_host = {NULL, time_plan, time_copy};
