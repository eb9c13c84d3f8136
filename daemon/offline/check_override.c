#include "daemon/offline/check_override.h"

#include <stdlib.h>
#include <strings.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/array.h"
#include "base/file.h"
#include "daemon/children/child.h"
#include "daemon/offline/rivals.h"
#include "daemon/offline/shape_report.h"
#include "daemon/registry/installed.h"

struct check {
    struct registry registry;
    struct override *loaded; /* from a folder; NULL if the override was given by name */
    const struct override *override;
    struct policy *policy; /* NULL for the built-in settings */
    struct device device;
    bool compiles_only;
    bool is_open; /* the rest is set up */
    struct offline_build build;
    struct offline_trial trial;
    struct rivals rivals;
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

static int find_device(struct check *check, const Ovd__CheckOverride *request, struct error *err)
{
    bool cuda = check->override->backend == BACKEND_CUDA;
    const char *arch = request->arch;
    const struct device *device;
    struct machine machine;

    if (cuda && *arch)
        return assume_gpu(arch, &check->device, err);
    if (machine_probe(uv_default_loop(), cuda ? MACHINE_CUDA : MACHINE_HOST, NULL, &machine, err))
        return error_set(err, ERR_UNSUPPORTED, "%s%s", err->message,
                         cuda ? "; give --arch to compile without a GPU" : "");
    if (machine_find_device(&machine, request->device, &device, err))
        return err->code;
    check->device = *device;
    if (*arch && strcasecmp(arch, device->arch) != 0)
        return error_set(err, ERR_INVALID,
                         "--arch: %s is a host override, and builds only for this machine's %s",
                         check->override->name, device->arch);
    return 0;
}

static int read_policy(struct check *check, const char *path, struct error *err)
{
    if (*path && policy_load(path, &check->registry, &check->policy, err))
        return error_set(err, ERR_SYSTEM, "%s", err->message);
    return 0;
}

/* A folder's override joins the registry too, unless its name is taken, so a policy can name it. */
static int find_override(struct check *check, const char *target, struct error *err)
{
    check->override = registry_find(&check->registry, target);
    if (check->override)
        return 0;
    if (access(target, F_OK))
        return error_set(err, ERR_NOT_FOUND, "'%s' is neither an override's name nor a folder",
                         target);
    if (override_load(target, &check->loaded, err) ||
        registry_add(&check->registry, target, false, err))
        return error_set(err, ERR_SYSTEM, "%s", err->message);
    check->override = check->loaded;
    return 0;
}

int check_open(const Ovd__OfflineRequest *request, void (*send)(Ovd__OverrideReport *report),
               struct check **opened, struct error *err)
{
    const Ovd__CheckOverride *wanted = request->check_override;
    Ovd__OverrideReport report = OVD__OVERRIDE_REPORT__INIT;
    struct check *check = alloc_zeroed(1, sizeof *check);

    if (installed_overrides(&check->registry, request->override_folders,
                            request->n_override_folders, err) ||
        find_override(check, wanted->target, err) || read_policy(check, wanted->policy, err) ||
        find_device(check, wanted, err) ||
        offline_build_open(&check->build, check->override, check->device.target, err)) {
        check_close(check);
        return err->code;
    }
    offline_trial_init(&check->trial, check->override->backend, &check->device, wanted->seed);
    check->rivals.registry = &check->registry;
    check->compiles_only = *wanted->arch;
    check->is_open = true;
    *opened = check;

    Ovd__Override identity = to_proto_override(check->override);
    report.override = &identity;
    report.arch = check->device.arch;
    report.device_model = check->device.model;
    send(&report);
    return 0;
}

void check_close(struct check *check)
{
    if (!check)
        return;
    if (check->is_open) {
        rivals_close(&check->rivals);
        offline_trial_close(&check->trial);
        offline_build_close(&check->build);
    }
    policy_free(check->policy);
    override_free(check->loaded);
    registry_clear(&check->registry);
    free(check);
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

/* `data` is NULL if there is none to audit. */
static void launch(struct check *check, const struct call *call, const struct offline_data *data,
                   struct build_result *result, struct shape_report *report)
{
    const struct policy_settings *settings = check->build.settings;
    struct failure failure;

    offline_trial_run(&check->trial, &check->build, call, OFFLINE_TRIAL_WHOLE, result);
    if (result->failed)
        return;
    shape_report_set_proof(report, &check->trial.trial.record);
    if (data)
        offline_trial_audit(&check->trial, &check->build, call, data, result);
    if (result->failed)
        return;
    report->message.audited = data != NULL;

    struct rival best = rivals_find_fastest(&check->rivals, &check->trial, &check->build, call);
    if (best.override)
        shape_report_set_best_installed(report, best.override, best.kernel_us);
    /* These come last, so that an author sees the trial's result without writing a policy. */
    if (trial_refuses_nondeterministic(check->override, settings, &failure) ||
        trial_refuses_slower(&report->proof, settings, &failure))
        build_result_fail(result, &failure);
}

static bool holds_tensors(const struct offline_data *data, const struct ovd_problem *problem)
{
    for (int i = 0; i < OVD_MAX_OPERANDS; i++) {
        if (data->offsets[i] > data->size ||
            call_operand_bytes(&problem->operands[i]) > data->size - data->offsets[i])
            return false;
    }
    return true;
}

int check_call(struct check *check, const Ovd__CheckCall *request, int data_fd,
               void (*send)(Ovd__ShapeReport *report), struct error *err)
{
    struct offline_data data = {data_fd, .offsets = request->offsets};
    struct shape_report report = {OVD__SHAPE_REPORT__INIT};
    struct build_result result;
    struct ovd_problem problem;
    struct call call;

    if (!child_unpack(request->problem, &problem, sizeof problem) ||
        (data_fd >= 0 &&
         (request->n_offsets != OVD_MAX_OPERANDS || file_check_memfd(data_fd, &data.size, err) ||
          !holds_tensors(&data, &problem))))
        return error_set(err, ERR_UNSUPPORTED, "ovd and ovctl are from different releases");
    call_from_problem(&call, check->override->op, &problem);
    /* The loop's clock has stood still since the last call, and deadlines count from it. */
    uv_update_time(uv_default_loop());

    struct policy_match match = match_call(check, &call);
    check->build.settings = match.settings;
    offline_build_call(&check->build, &call, &result);
    if (build_result_can_launch(&result) && !check->compiles_only)
        launch(check, &call, data_fd >= 0 ? &data : NULL, &result, &report);
    shape_report_fill(&report, check->override, &call, &result);
    report.message.rule = (char *)(match.rule ? match.rule : "");
    send(&report.message);
    build_result_free(&result);
    return 0;
}
