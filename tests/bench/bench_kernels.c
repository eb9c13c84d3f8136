/*
 * bench_kernels [--once] [--override NAME] [OP [SHAPE...]]
 *
 * Checks each op's reference and a shipped override against fp64, then times them. The override is
 * the first by priority that takes the shape, or the one that is named. A SHAPE is one argument,
 * with spaces between its keys. --once runs each kernel only for the check, as suits a sanitizer or
 * profiler, and shows the time of that run.
 */
#include <getopt.h>
#include <sodium.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "daemon/children/machine.h"
#include "daemon/offline/offline_build.h"
#include "daemon/registry/installed.h"
#include "daemon/roles/roles.h"
#include "kernels/check/accuracy.h"
#include "tests/bench/measure.h"
#include "tests/bench/suite.h"
#include "tests/bench/timing.h"

static const struct suite *const SUITES[] = {&suite_rms_norm, &suite_rms_norm_backward,
                                             &suite_grouped_gemm, &suite_prenorm_gemm, NULL};

struct bench {
    struct registry registry;
    struct machine machine;
    const struct timing *timing;
    bool once;
    const struct override *named; /* or NULL */
    double copy_bytes_per_us;
    const struct suite *suite;
    struct offline_build *builds; /* one for each override that the suite may time, by priority */
    size_t build_count;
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

/* False if it declines. */
static bool time_override(const struct bench *bench, struct offline_build *build,
                          struct sample *sample, double limit_us)
{
    struct build_result result;

    offline_build_call(build, &sample->call, &result);
    if (result.failed)
        measure_fail(result.failure.detail);

    bool takes = result.code_fd >= 0;
    if (takes) {
        double us = time_plan(bench, sample, &result.plan, result.code_fd);
        print_time(sample, us);
        printf(" %6.1f%% %s", 100 * limit_us / us, build->override->name);
        if (result.plan.launches[0].early_start) {
            result.plan.launches[0].early_start = 0;
            printf(" (%.1f%% with no early start)",
                   100 * limit_us / time_plan(bench, sample, &result.plan, result.code_fd));
        }
    }
    build_result_free(&result);
    return takes;
}

static void time_first_taker(const struct bench *bench, struct sample *sample, double limit_us)
{
    for (size_t i = 0; i < bench->build_count; i++) {
        if (time_override(bench, &bench->builds[i], sample, limit_us))
            return;
    }
    if (bench->build_count)
        printf(" %10s", "declines");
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
    time_first_taker(bench, &sample, limit_us);
    puts("");
    fflush(stdout);
    sample_free(&sample);
}

static void open_builds(struct bench *bench)
{
    struct error err;

    bench->builds = alloc_zeroed(REGISTRY_MAX_OVERRIDES, sizeof *bench->builds);
    for (size_t i = 0; i < bench->registry.count; i++) {
        const struct override *override = bench->registry.overrides[i];

        if (override->op != bench->suite->op || override->backend != bench->machine.backend ||
            (bench->named && override != bench->named))
            continue;
        if (offline_build_open(&bench->builds[bench->build_count++], override,
                               bench->machine.devices[0].target, &err))
            measure_fail(err.message);
    }
}

static void close_builds(struct bench *bench)
{
    while (bench->build_count)
        offline_build_close(&bench->builds[--bench->build_count]);
    free(bench->builds);
}

static void time_suite(struct bench *bench, const struct suite *suite, const char *const *shapes)
{
    int width = 0;

    bench->suite = suite;
    open_builds(bench);
    for (const char *const *shape = shapes; *shape; shape++)
        width = (int)strlen(*shape) > width ? (int)strlen(*shape) : width;
    printf("\n%-*s %9s %10s %8s %10s %8s %7s\n", width, suite->op->name, "at copy", "reference",
           "TFLOP/s", "override", "TFLOP/s", "of copy");
    for (const char *const *shape = shapes; *shape; shape++)
        time_shape(bench, *shape, width);
    close_builds(bench);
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

/* Gives the override's name, or NULL. */
static const char *parse_options(struct bench *bench, int argc, char **argv)
{
    static const struct option OPTIONS[] = {
        {"once", no_argument, NULL, '1'}, {"override", required_argument, NULL, 'o'}, {0}};
    const char *name = NULL;

    for (int option; (option = getopt_long(argc, argv, "", OPTIONS, NULL)) != -1;) {
        if (option == '1')
            bench->once = true;
        else if (option == 'o')
            name = optarg;
        else
            measure_fail("usage: bench_kernels [--once] [--override NAME] [OP [SHAPE...]]");
    }
    return name;
}

/* `op` may be NULL. */
static const struct override *find_override(const struct bench *bench, const char *name,
                                            const struct op *op)
{
    const struct override *override = registry_find(&bench->registry, name);

    if (!override || override->backend != bench->machine.backend || (op && override->op != op))
        measure_fail(alloc_format("'%s' is no shipped override of this op and back end", name));
    return override;
}

int main(int argc, char **argv)
{
    static struct bench bench;
    const struct op *only = NULL;
    struct error err;

    if (sodium_init() < 0)
        return 1;
    if (argc == 3 && strcmp(argv[1], "--role") == 0)
        return roles_main(argv[2]);

    const char *name = parse_options(&bench, argc, argv);
    argc -= optind - 1;
    argv += optind - 1;
    if ((argc > 1 && op_find(argv[1], &only, &err)) ||
        installed_overrides(&bench.registry, NULL, 0, &err) ||
        machine_probe(uv_default_loop(), MACHINE_AUTO, NULL, &bench.machine, &err))
        measure_fail(err.message);
    if (name) {
        bench.named = find_override(&bench, name, only);
        only = bench.named->op;
    }
    open_device(&bench);
    for (size_t i = 0; SUITES[i]; i++) {
        if (!only || only == SUITES[i]->op)
            time_suite(&bench, SUITES[i],
                       argc > 2 ? (const char *const *)argv + 2
                                : SUITES[i]->shapes[bench.machine.backend]);
    }
    return 0;
}
