/*
 * Times the shipped rms_norm override and the reference against this device's copy rate, and checks
 * each result against fp64. Each argument is one shape's keys, to time in place of the usual ones.
 */
#include <sodium.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "daemon/installed.h"
#include "daemon/machine/machine.h"
#include "daemon/offline/workshop.h"
#include "daemon/roles.h"
#include "kernels/accuracy.h"
#include "kernels/layout.h"
#include "kernels/op_data.h"
#include "kernels/shape.h"
#include "tests/bench/measure.h"
#include "tests/bench/timing.h"

static const char *const CUDA_SHAPES[] = {
    "m=1 n=4096",
    "m=64 n=7168",
    "m=262144 n=128",
    "m=32768 n=1024",
    "m=8192 n=4096",
    "m=32768 n=4096",
    "m=16384 n=7168",
    "m=16384 n=16384",
    "m=65536 n=896",
    "m=16384 n=2880",
    "m=8192 n=5120",
    "m=8192 n=12288",
    "m=4096 n=32768",
    "m=8192 n=4096 dtype=f16",
    "m=8192 n=4096 dtype=f32",
    "m=8192 n=4096 weight=f32",
    "m=8192 n=4096 layout=sliced",
    "m=4096 n=65536",
    "m=1024 n=262144",
    "m=8192 n=4099",
    "m=1 n=268435456",
    NULL,
};

static const char *const HOST_SHAPES[] = {
    "m=65536 n=128", "m=2048 n=4096", "m=2048 n=4096 dtype=f16", "m=2048 n=4096 dtype=f32", NULL,
};

struct bench {
    struct machine machine;
    const struct timing *timing;
    struct workshop workshop;
    double copy_bytes_per_us;
};

static double time_and_check(const struct bench *bench, const struct subject *subject)
{
    const struct call *call = subject->call;
    struct accuracy accuracy = {0};

    for (int i = 0; i < call->op->operand_count; i++) {
        if (call->op->operands[i].output)
            memset(subject->data[i], 0xff, call_operand_bytes(&call->problem.operands[i]));
    }

    double us = bench->timing->time_plan(subject);
    call->op->verify(&call->problem, &(struct op_data){0}, &accuracy);
    if (accuracy.failed)
        measure_fail(accuracy.first_wrong);
    return us;
}

static void time_override(struct bench *bench, const struct call *call, void *const *data,
                          double limit_us)
{
    struct product product;

    workshop_build(&bench->workshop, call, &product);
    if (product.failed)
        measure_fail(product.failure.detail);
    if (product.code_fd < 0) {
        puts("  declines");
    } else {
        struct subject subject = {call, data, &product.plan, product.code_fd};
        double us = time_and_check(bench, &subject);
        printf(" %9.2f %6.1f%%", us, 100 * limit_us / us);
        if (product.plan.launches[0].early_start) {
            product.plan.launches[0].early_start = 0;
            printf(" %14.1f%%", 100 * limit_us / bench->timing->time_plan(&subject));
        }
        puts("");
    }
    workshop_discard(&product);
}

static void time_shape(struct bench *bench, const char *keys)
{
    const struct op *op = bench->workshop.override->op;
    void *data[OVD_MAX_OPERANDS] = {0};
    struct ovd_plan plan = {0};
    uint64_t moved_bytes = 0;
    struct call call;
    struct error err;

    if (shape_example_text(op, keys, &call, &err))
        measure_fail(err.message);
    for (int i = 0; i < op->operand_count; i++) {
        const struct ovd_operand *operand = &call.problem.operands[i];
        data[i] = alloc_zeroed(call_operand_bytes(operand), 1);
        if (operand->dtype)
            moved_bytes += layout_elements(&operand->layout) * ovd_dtype_bytes(operand->dtype);
    }
    op->generate(&call.problem, data, 1);
    op->reference[bench->machine.backend].plan(&call.problem, &bench->workshop.target, &plan);

    double limit_us = (double)moved_bytes / bench->copy_bytes_per_us;
    printf("%-30s %9.2f %10.2f", keys, limit_us,
           time_and_check(bench, &(struct subject){&call, data, &plan, -1}));
    time_override(bench, &call, data, limit_us);
    fflush(stdout);
    for (int i = 0; i < op->operand_count; i++)
        free(data[i]);
}

int main(int argc, char **argv)
{
    static struct bench bench = {.timing = &timing_host};
    static struct registry registry;
    struct error err;

    if (sodium_init() < 0)
        return 1;
    if (argc == 3 && strcmp(argv[1], "--role") == 0)
        return roles_play(argv[2]);
    if (installed_overrides(&registry, NULL, 0, &err) ||
        machine_probe(uv_default_loop(), MACHINE_AUTO, NULL, &bench.machine, &err))
        measure_fail(err.message);

    const struct device *device = &bench.machine.devices[0];
    bool on_gpu = bench.machine.backend == BACKEND_CUDA;
    const struct override *override =
        registry_find(&registry, on_gpu ? "rms_norm.cuda" : "rms_norm.host");
    if (!override || workshop_open(&bench.workshop, override, device->target, &err))
        measure_fail(override ? err.message : "the shipped override is missing");
#if OVD_HAVE_CUDA
    if (on_gpu)
        bench.timing = &timing_cuda;
#endif
    if (bench.timing->open)
        bench.timing->open(device->name);

    uint64_t copy_bytes = on_gpu ? UINT64_C(1) << 30 : UINT64_C(1) << 24;
    bench.copy_bytes_per_us = 2 * (double)copy_bytes / bench.timing->time_copy(copy_bytes);
    printf("%s on %s, which copies at %.0f GB/s, reads and writes counted. Times in us.\n",
           override->name, device->model, bench.copy_bytes_per_us / 1000);
    printf("%-30s %9s %10s %9s %7s %15s\n", "shape", "at copy", "reference", "override", "of copy",
           on_gpu ? "no early start" : "");
    for (const char *const *keys = argc > 1 ? (const char *const *)argv + 1
                                   : on_gpu ? CUDA_SHAPES
                                            : HOST_SHAPES;
         *keys; keys++)
        time_shape(&bench, *keys);
    workshop_close(&bench.workshop);
    return 0;
}
