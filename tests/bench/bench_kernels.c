/*
 * bench_kernels [--once] [OP [SHAPE...]]
 *
 * Checks each op's reference and shipped override against fp64, then times them. A SHAPE is one
 * argument, with spaces between its keys. --once runs each kernel only for the check, as suits a
 * sanitizer or profiler, and shows the time of that run.
 */
#include <sodium.h>
#include <stdlib.h>

#include "daemon/installed.h"
#include "daemon/machine/machine.h"
#include "daemon/offline/workshop.h"
#include "daemon/roles.h"
#include "kernels/accuracy.h"
#include "tests/bench/measure.h"
#include "tests/bench/suite.h"
#include "tests/bench/timing.h"

static const struct suite *const SUITES[] = {&suite_rms_norm, &suite_rms_norm_backward,
                                             &suite_grouped_gemm, NULL};

struct bench {
    struct registry registry;
    struct machine machine;
    const struct timing *timing;
    bool once;
    double copy_bytes_per_us;
    const struct suite *suite;
    struct workshop workshop; /* its override is NULL if the suite has none */
};

static void check(const struct subject *subject)
{
    struct accuracy accuracy = {0};

    subject->call->op->verify(&subject->call->problem, subject->data, &accuracy);
    if (accuracy.failed)
        measure_fail(accuracy.first_wrong);
}

static double time_plan(const struct bench *bench, struct sample *sample,
                        const struct ovd_plan *plan, int code_fd)
{
    struct subject subject = {&sample->call, &sample->data, plan,
                              code_fd,       bench->once,   bench->suite->rest_ms};

    sample_reset(sample);
    return bench->timing->time_plan(&subject, check);
}

static void print_time(const struct sample *sample, double us)
{
    printf(" %10.2f", us);
    if (sample->flops > 0)
        printf(" %8.3g", sample->flops / us / 1e6);
    else
        printf(" %8s", "");
}

static void time_override(struct bench *bench, struct sample *sample, double limit_us)
{
    struct product product;

    workshop_build(&bench->workshop, &sample->call, &product);
    if (product.failed)
        measure_fail(product.failure.detail);
    if (product.code_fd < 0) {
        printf(" %10s", "declines");
    } else {
        double us = time_plan(bench, sample, &product.plan, product.code_fd);
        print_time(sample, us);
        printf(" %6.1f%%", 100 * limit_us / us);
        if (product.plan.launches[0].early_start) {
            product.plan.launches[0].early_start = 0;
            printf(" (%.1f%% with no early start)",
                   100 * limit_us / time_plan(bench, sample, &product.plan, product.code_fd));
        }
    }
    workshop_discard(&product);
}

static void time_shape(struct bench *bench, const char *shape, int width)
{
    const struct op *op = bench->suite->op;
    struct sample sample = {0};
    struct ovd_plan plan = {0};

    bench->suite->make(shape, &sample);
    op_data_remember(op, &sample.call.problem, &sample.data);
    op->reference[bench->machine.backend].plan(&sample.call.problem,
                                               &bench->machine.devices[0].target, &plan);

    double limit_us = sample.bytes / bench->copy_bytes_per_us;
    printf("%-*s %9.2f", width, shape, limit_us);
    print_time(&sample, time_plan(bench, &sample, &plan, -1));
    if (bench->workshop.override)
        time_override(bench, &sample, limit_us);
    puts("");
    fflush(stdout);
    sample_free(&sample);
}

static void time_suite(struct bench *bench, const struct suite *suite, const char *const *shapes)
{
    const char *name = suite->overrides[bench->machine.backend];
    const struct override *override = name ? registry_find(&bench->registry, name) : NULL;
    struct error err;
    int width = 0;

    bench->suite = suite;
    bench->workshop = (struct workshop){0};
    if (name && (!override ||
                 workshop_open(&bench->workshop, override, bench->machine.devices[0].target, &err)))
        measure_fail(override ? err.message : "the shipped override is missing");
    for (const char *const *shape = shapes; *shape; shape++)
        width = (int)strlen(*shape) > width ? (int)strlen(*shape) : width;
    printf("\n%-*s %9s %10s %8s %10s %8s %7s\n", width, name ? name : suite->op->name, "at copy",
           "reference", "TFLOP/s", "override", "TFLOP/s", "of copy");
    for (const char *const *shape = shapes; *shape; shape++)
        time_shape(bench, *shape, width);
    if (name)
        workshop_close(&bench->workshop);
}

static void open_device(struct bench *bench)
{
    const struct device *device = &bench->machine.devices[0];
    bool on_gpu = bench->machine.backend == BACKEND_CUDA;
    uint64_t copy_bytes = on_gpu ? UINT64_C(1) << 30 : UINT64_C(1) << 24;

    bench->timing = &timing_host;
#if OVD_HAVE_CUDA
    if (on_gpu)
        bench->timing = &timing_cuda;
#endif
    if (bench->timing->open)
        bench->timing->open(device->name);
    bench->copy_bytes_per_us = 2 * (double)copy_bytes / bench->timing->time_copy(copy_bytes);
    printf("%s copies at %.0f GB/s, reads and writes counted. Times are in us.\n", device->model,
           bench->copy_bytes_per_us / 1000);
}

int main(int argc, char **argv)
{
    static struct bench bench;
    const struct op *only = NULL;
    struct error err;

    if (sodium_init() < 0)
        return 1;
    if (argc == 3 && strcmp(argv[1], "--role") == 0)
        return roles_play(argv[2]);
    bench.once = argc > 1 && strcmp(argv[1], "--once") == 0;
    argc -= bench.once;
    argv += bench.once;
    if ((argc > 1 && op_find(argv[1], &only, &err)) ||
        installed_overrides(&bench.registry, NULL, 0, &err) ||
        machine_probe(uv_default_loop(), MACHINE_AUTO, NULL, &bench.machine, &err))
        measure_fail(err.message);
    open_device(&bench);
    for (size_t i = 0; SUITES[i]; i++) {
        if (!only || only == SUITES[i]->op)
            time_suite(&bench, SUITES[i],
                       argc > 2 ? (const char *const *)argv + 2
                                : SUITES[i]->shapes[bench.machine.backend]);
    }
    return 0;
}
