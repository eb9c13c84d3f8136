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
    struct offline_build build;
    struct offline_trial trial;
    struct build_result results[MAX_SHAPES];
    struct shape_report reports[MAX_SHAPES];
};

/* With --arch there is no GPU to query, so describe a typical GPU of that architecture. */
static int assume_gpu(const char *arch, struct device *device, struct error *err)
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
        return assume_gpu(arch, &check->device, err);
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
    struct build_result *result = &check->results[index];
    struct shape_report *report = &check->reports[index];
    struct policy_match match = match_call(check, call);

    check->build.settings = match.settings;
    offline_build_call(&check->build, call, result);
    if (result->code_fd >= 0 && !result->failed && !*check->request->arch)
        offline_trial_run(&check->trial, call, result, &report->record);
    shape_report_fill(report, check->override, call, result);
    report->message.rule = (char *)(match.rule ? match.rule : "");
    return &report->message;
}

static int check_calls(struct check *check, void (*send)(Ovd__OverrideReport *report),
                       struct error *err)
{
    Ovd__OverrideReport report = OVD__OVERRIDE_REPORT__INIT;
    Ovd__Override identity = to_proto_override(check->override);
    Ovd__ShapeReport *shapes[MAX_SHAPES];
    bool failed = false, taken = false;

    if (offline_build_open(&check->build, check->override, check->device.target, err))
        return err->code;
    offline_trial_init(&check->trial, &check->build, &check->device);
    for (size_t i = 0; i < check->count; i++) {
        shapes[i] = check_call(check, i);
        failed |= check->results[i].failed;
        taken |= !*check->results[i].plan.declined;
    }
    offline_trial_close(&check->trial);
    offline_build_close(&check->build);
    report.override = &identity;
    report.arch = check->device.arch;
    report.device_model = check->device.model;
    report.ok = taken && !failed;
    report.shapes = shapes;
    report.n_shapes = check->count;
    send(&report);
    for (size_t i = 0; i < check->count; i++)
        build_result_free(&check->results[i]);
    return 0;
}

/* The override is added to the registry too, unless its name is taken, so a policy can name it. */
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
