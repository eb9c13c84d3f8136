#include "daemon/offline/check_override.h"

#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/array.h"
#include "daemon/children/child.h"
#include "daemon/offline/offline_trial.h"
#include "daemon/offline/shape_report.h"

#define MAX_SHAPES 16

struct check {
    const Ovd__CheckOverride *request;
    const struct override *override;
    struct policy *policy; /* NULL for the built-in settings */
    struct device device;
    struct call calls[MAX_SHAPES];
    size_t count;
    struct workshop workshop;
    struct tryout tryout;
    struct product products[MAX_SHAPES];
    struct shape_report reports[MAX_SHAPES];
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

static int find_device(struct check *check, struct error *err)
{
    bool cuda = check->override->backend == BACKEND_CUDA;
    const char *arch = check->request->arch;
    const struct device *device;
    struct machine machine;

    if (cuda && *arch)
        return imagine_gpu(arch, &check->device, err);
    if (machine_probe(uv_default_loop(), cuda ? MACHINE_CUDA : MACHINE_HOST, NULL, &machine, err))
        return error_set(err, ERR_UNSUPPORTED, "%s%s", err->message,
                         cuda ? "; give --arch to compile without a GPU" : "");
    if (machine_find_device(&machine, check->request->device, &device, err))
        return err->code;
    check->device = *device;
    if (*arch && strcasecmp(arch, device->arch) != 0)
        return error_set(err, ERR_INVALID,
                         "--arch: %s is a host override, and builds only for this machine's %s",
                         check->override->name, device->arch);
    return 0;
}

static int take_exact_call(const struct override *override, const Ovd__ExactCall *exact,
                           struct call *call, struct error *err)
{
    struct ovd_problem problem;

    if (strcmp(exact->op, override->op->name) != 0)
        return error_set(err, ERR_INVALID, "--call: it is a call of %.80s, and %s is for %s",
                         exact->op, override->name, override->op->name);
    if (!child_unpack(exact->problem, &problem, sizeof problem))
        return error_set(err, ERR_UNSUPPORTED, "ovd and ovctl are from different releases");
    call_from_problem(call, override->op, &problem);
    return 0;
}

static int list_calls(struct check *check, struct error *err)
{
    const Ovd__CheckOverride *request = check->request;
    const struct op *op = check->override->op;
    const char *const *samples = op->sample_shapes[check->override->backend];
    int rc = 0;

    check->count = 1;
    if (request->call)
        return take_exact_call(check->override, request->call, check->calls, err);
    if (request->n_keys)
        return shape_example(op, request->keys, request->n_keys, check->calls, err);
    for (check->count = 0; !rc && check->count < MAX_SHAPES && *samples; check->count++)
        rc = shape_example_text(op, *samples++, &check->calls[check->count], err);
    return rc;
}

static int read_policy(struct check *check, const struct registry *registry, struct error *err)
{
    const char *path = check->request->policy;

    if (*path && policy_load(path, registry, &check->policy, err))
        return error_set(err, ERR_SYSTEM, "%s", err->message);
    return 0;
}

static struct policy_match match_call(const struct check *check, const struct call *call)
{
    struct shape shape = shape_of(call);
    const struct device *device = &check->device;
    struct origin origin = {
        check->override->backend, device->arch, *device->name ? device->name : NULL, device->model,
        device->number,           getuid()};

    return check->policy ? policy_match(check->policy, &shape, &origin)
                         : (struct policy_match){NULL, &policy_builtin_settings};
}

static Ovd__ShapeReport *check_call(struct check *check, size_t index)
{
    const struct call *call = &check->calls[index];
    struct product *product = &check->products[index];
    struct shape_report *report = &check->reports[index];
    struct policy_match match = match_call(check, call);

    check->workshop.settings = match.settings;
    workshop_build(&check->workshop, call, product);
    if (product->code_fd >= 0 && !product->failed && !*check->request->arch)
        tryout_hold(&check->tryout, call, product, &report->record);
    report_shape(report, check->override, call, product);
    report->message.rule = (char *)(match.rule ? match.rule : "");
    return &report->message;
}

static int check_calls(struct check *check, void (*send)(Ovd__OverrideReport *report),
                       struct error *err)
{
    Ovd__OverrideReport report = OVD__OVERRIDE_REPORT__INIT;
    Ovd__Override identity = wire_override(check->override);
    Ovd__ShapeReport *shapes[MAX_SHAPES];
    bool failed = false, taken = false;

    if (workshop_open(&check->workshop, check->override, check->device.target, err))
        return err->code;
    tryout_init(&check->tryout, &check->workshop, &check->device);
    for (size_t i = 0; i < check->count; i++) {
        shapes[i] = check_call(check, i);
        failed |= check->products[i].failed;
        taken |= !*check->products[i].plan.declined;
    }
    tryout_close(&check->tryout);
    workshop_close(&check->workshop);
    report.override = &identity;
    report.arch = check->device.arch;
    report.device_model = check->device.model;
    report.ok = taken && !failed;
    report.shapes = shapes;
    report.n_shapes = check->count;
    send(&report);
    for (size_t i = 0; i < check->count; i++)
        workshop_discard(&check->products[i]);
    return 0;
}

/* It joins the registry too, unless its name is taken, so that the policy may name it. */
static int load_folder(struct registry *registry, const char *folder, struct override **loaded,
                       struct error *err)
{
    if (access(folder, F_OK))
        return error_set(err, ERR_NOT_FOUND, "'%s' is neither an override's name nor a folder",
                         folder);
    if (override_load(folder, loaded, err) || registry_add(registry, folder, false, err))
        return error_set(err, ERR_SYSTEM, "%s", err->message);
    return 0;
}

int check_override(struct registry *registry, const Ovd__CheckOverride *request,
                   void (*send)(Ovd__OverrideReport *report), struct error *err)
{
    const struct override *known = registry_find(registry, request->target);
    struct check *check = alloc_zeroed(1, sizeof *check);
    struct override *loaded = NULL;
    int rc = known ? 0 : load_folder(registry, request->target, &loaded, err);

    check->request = request;
    check->override = known ? known : loaded;
    if (!rc && (list_calls(check, err) || read_policy(check, registry, err) ||
                find_device(check, err) || check_calls(check, send, err)))
        rc = err->code;
    policy_free(check->policy);
    override_free(loaded);
    free(check);
    return rc;
}
