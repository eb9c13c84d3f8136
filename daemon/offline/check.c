#include "daemon/offline/check.h"

#include <inttypes.h>
#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/array.h"
#include "base/text.h"
#include "base/units.h"
#include "daemon/compiler/ptxas_report.h"
#include "daemon/machine/machine.h"
#include "daemon/offline/workshop.h"
#include "daemon/reason.h"
#include "daemon/wire.h"

#define MAX_SHAPES 16
#define MAX_KERNELS 32

struct finding {
    struct call call;
    struct product product;
    struct wire_shape shape;
    char defines[OVD_MAX_DEFINES][64], *define_list[OVD_MAX_DEFINES];
    struct kernel_resources resources[MAX_KERNELS];
    Ovd__KernelReport kernels[MAX_KERNELS], *kernel_list[MAX_KERNELS];
    Ovd__ShapeReport message;
};

/* With no GPU to ask, a planner is told of a typical one. */
static int imagine_gpu(const char *arch, struct device *device, struct error *err)
{
    static const struct ovd_target LARGE[] = {{80, 108, 163 << 10},
                                              {87, 16, 163 << 10},
                                              {90, 132, 227 << 10},
                                              {100, 148, 227 << 10},
                                              {103, 148, 227 << 10}};
    char *end = NULL;
    long sm = strncasecmp(arch, "sm_", 3) == 0 ? strtol(arch + 3, &end, 10) : 0;

    if (sm < MACHINE_MIN_SM || sm > 999 || (*end && strcasecmp(end, "a") != 0))
        return error_set(err, ERR_INVALID,
                         "--arch: '%.80s' is not sm_%d or a later one, such as sm_90", arch,
                         MACHINE_MIN_SM);
    device->target = (struct ovd_target){(int32_t)sm, 84, 99 << 10};
    for (size_t i = 0; i < ARRAY_COUNT(LARGE); i++) {
        if (LARGE[i].sm == sm)
            device->target = LARGE[i];
    }
    snprintf(device->arch, sizeof device->arch, "sm_%d", (int)sm);
    return 0;
}

static int find_device(const struct override *override, const char *arch, struct device *device,
                       struct error *err)
{
    bool cuda = override->backend == BACKEND_CUDA;
    struct machine machine;

    if (cuda && *arch)
        return imagine_gpu(arch, device, err);
    if (machine_probe(uv_default_loop(), cuda ? MACHINE_CUDA : MACHINE_HOST, NULL, &machine, err))
        return error_set(err, ERR_UNSUPPORTED, "%s%s", err->message,
                         cuda ? "; give --arch to compile without a GPU" : "");
    *device = machine.devices[0];
    if (*arch && strcasecmp(arch, device->arch) != 0)
        return error_set(err, ERR_INVALID,
                         "--arch: %s is a host override, and builds only for this machine's %s",
                         override->name, device->arch);
    return 0;
}

/* Gives the number of shapes, or a negative code. */
static int list_calls(const struct override *override, const Ovd__CheckOverride *request,
                      struct finding *findings, struct error *err)
{
    const struct op *op = override->op;
    const char *const *samples = op->sample_shapes[override->backend];
    int count = 0;

    if (request->n_keys)
        return shape_example(op, request->keys, request->n_keys, &findings->call, err) ? err->code
                                                                                       : 1;
    for (; count < MAX_SHAPES && samples[count]; count++) {
        if (shape_example_text(op, samples[count], &findings[count].call, err))
            return err->code;
    }
    return count;
}

/* A host compiler reports no figures, so there the kernels are those that the plan names. */
static size_t read_resources(const struct product *product, enum backend backend,
                             struct kernel_resources *resources)
{
    const char *log = product->log;
    size_t count = 0;

    while (backend == BACKEND_CUDA && count < MAX_KERNELS &&
           ptxas_report_next(&log, &resources[count]))
        count++;
    for (; backend == BACKEND_HOST && count < product->plan.launch_count; count++)
        text_copy(resources[count].name, sizeof resources->name,
                  product->plan.launches[count].kernel);
    return count;
}

static void describe_kernels(struct finding *finding, enum backend backend)
{
    finding->message.kernels = finding->kernel_list;
    finding->message.n_kernels = read_resources(&finding->product, backend, finding->resources);
    for (size_t i = 0; i < finding->message.n_kernels; i++) {
        struct kernel_resources *from = &finding->resources[i];
        Ovd__KernelReport *to = finding->kernel_list[i] = &finding->kernels[i];

        ovd__kernel_report__init(to);
        to->name = text_sanitize(from->name, false);
        to->registers = from->registers;
        to->stack_bytes = from->stack_bytes;
        to->spill_bytes = from->spill_bytes;
        to->shared_bytes = from->shared_bytes;
    }
}

static void describe(struct finding *finding, enum backend backend)
{
    struct product *product = &finding->product;
    Ovd__ShapeReport *message = &finding->message;
    struct shape shape = shape_of(&finding->call);

    ovd__shape_report__init(message);
    message->n_shape = wire_shape(&finding->shape, &shape);
    message->shape = finding->shape.list;
    message->log = product->log;
    message->compile_ms = (uint32_t)product->compile_ms;
    message->defines = finding->define_list;
    message->n_defines = *product->plan.declined ? 0 : product->plan.define_count;
    for (size_t i = 0; i < message->n_defines; i++) {
        message->defines[i] = finding->defines[i];
        snprintf(finding->defines[i], sizeof finding->defines[i], "%s=%" PRId64,
                 product->plan.defines[i].name, product->plan.defines[i].value);
    }
    if (product->failed) {
        message->result =
            (char *)(product->failure.reason ? product->failure.reason : REASON_PENDING);
        message->detail = product->failure.detail;
    } else if (product->code_fd < 0) {
        message->result = REASON_UNSUPPORTED;
        message->detail = product->plan.declined;
    } else {
        message->result = "compiled";
        describe_kernels(finding, backend);
    }
}

static int build_all(const struct override *override, struct device *device,
                     struct finding *findings, int count, void (*send)(Ovd__OverrideReport *report),
                     struct error *err)
{
    Ovd__OverrideReport report = OVD__OVERRIDE_REPORT__INIT;
    Ovd__Override identity = wire_override(override);
    Ovd__ShapeReport *shapes[MAX_SHAPES];
    struct workshop workshop;
    bool failed = false, compiled = false;

    if (workshop_open(&workshop, override, device->target, err))
        return err->code;
    for (int i = 0; i < count; i++) {
        workshop_build(&workshop, &findings[i].call, &findings[i].product);
        describe(&findings[i], override->backend);
        shapes[i] = &findings[i].message;
        failed |= findings[i].product.failed;
        compiled |= findings[i].product.code_fd >= 0;
    }
    workshop_close(&workshop);
    report.override = &identity;
    report.arch = device->arch;
    report.ok = compiled && !failed;
    report.shapes = shapes;
    report.n_shapes = (size_t)count;
    send(&report);
    for (int i = 0; i < count; i++)
        workshop_discard(&findings[i].product);
    return 0;
}

static int check(const struct override *override, const Ovd__CheckOverride *request,
                 void (*send)(Ovd__OverrideReport *report), struct error *err)
{
    struct finding *findings = alloc_zeroed(MAX_SHAPES, sizeof *findings);
    struct device device = {0};
    int count = list_calls(override, request, findings, err);
    int rc = count < 0 ? count : find_device(override, request->arch, &device, err);

    if (!rc)
        rc = build_all(override, &device, findings, count, send, err);
    free(findings);
    return rc;
}

int check_override(const struct registry *registry, const Ovd__CheckOverride *request,
                   void (*send)(Ovd__OverrideReport *report), struct error *err)
{
    const struct override *known = registry_find(registry, request->target);
    struct override *loaded = NULL;

    if (known)
        return check(known, request, send, err);
    if (access(request->target, F_OK))
        return error_set(err, ERR_NOT_FOUND, "'%s' is neither an override's name nor a folder",
                         request->target);
    /* To ovctl, ERR_INVALID means that its arguments were wrong. */
    if (override_load(request->target, &loaded, err))
        return error_set(err, ERR_SYSTEM, "%s", err->message);

    int rc = check(loaded, request, send, err);
    override_free(loaded);
    return rc;
}
