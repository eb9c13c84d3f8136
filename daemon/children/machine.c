#include "daemon/children/machine.h"

#include <stdlib.h>
#include <strings.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/text.h"
#include "base/units.h"
#include "daemon/children/child.h"

#define PROBE_TIMEOUT_MS 60000

struct probe {
    struct child *child;
    struct machine *machine;
    char cpu_model[96];
    bool answered;
    struct error failure; /* why there is no answer, or no GPU */
};

static void copy_compiler(struct compiler_info *to, const Ovd__Compiler *from)
{
    if (!from)
        return;
    text_copy_clean(to->version, sizeof to->version, from->version);
    text_copy_clean(to->identity, sizeof to->identity, from->identity);
    text_copy_clean(to->headers_identity, sizeof to->headers_identity, from->headers_identity);
    text_copy_clean(to->problem, sizeof to->problem, from->problem);
    to->cuda_version = from->cuda_version;
}

void machine_describe_old_driver(int driver_version, int nvrtc_version,
                                 char out[MACHINE_OLD_DRIVER_BYTES])
{
    *out = '\0';
    if (driver_version < nvrtc_version)
        snprintf(out, MACHINE_OLD_DRIVER_BYTES, "the driver is for CUDA %d.%d, and NVRTC is %d.%d",
                 driver_version / 1000, driver_version % 1000 / 10, nvrtc_version / 1000,
                 nvrtc_version % 1000 / 10);
}

static void add_gpu(struct probe *probe, const Ovd__ProbedDevice *gpu, unsigned number)
{
    struct machine *machine = probe->machine;
    struct device device = {.index = machine->device_count,
                            .number = number,
                            .is_exclusive = gpu->exclusive,
                            .is_under_mps = gpu->mps};

    if (!child_unpack(gpu->target, &device.target, sizeof device.target) ||
        machine->device_count == MACHINE_MAX_DEVICES)
        return;
    text_copy_clean(device.name, sizeof device.name, gpu->uuid);
    text_copy_clean(device.model, sizeof device.model, gpu->model);
    snprintf(device.arch, sizeof device.arch, "sm_%d", device.target.sm);
    machine_describe_old_driver(machine->driver_version, machine->nvrtc.cuda_version,
                                device.old_driver);
    if (device.target.sm >= MACHINE_MIN_SM)
        machine->devices[machine->device_count++] = device;
    else
        error_format(&probe->failure, ERR_UNSUPPORTED, "the %s is %s, and ovd needs sm_%d or later",
                     device.model, device.arch, MACHINE_MIN_SM);
}

static void on_reply(void *owner, const Ovd__ChildReply *reply, int fd)
{
    struct probe *probe = owner;
    const Ovd__Probed *found = reply->probed;

    if (fd >= 0)
        close(fd);
    child_kill(probe->child);
    if (!found)
        return;
    probe->answered = true;
    text_copy_clean(probe->cpu_model, sizeof probe->cpu_model, found->cpu_model);
    text_copy_clean(probe->machine->driver, sizeof probe->machine->driver, found->driver);
    probe->machine->driver_version = found->driver_version;
    probe->machine->sandbox = !found->sandbox_features ? "none"
                              : *found->sandbox_gaps   ? "partial"
                                                       : "full";
    text_copy_clean(probe->machine->sandbox_reason, sizeof probe->machine->sandbox_reason,
                    found->sandbox_gaps);
    copy_compiler(&probe->machine->cc, found->cc);
    copy_compiler(&probe->machine->nvrtc, found->nvrtc);
    error_format(&probe->failure, ERR_UNSUPPORTED, "%s",
                 *found->cuda_problem ? found->cuda_problem : "the driver shows no GPU");
    for (size_t i = 0; i < found->n_gpus; i++)
        add_gpu(probe, found->gpus[i], (unsigned)i);
}

static void on_overdue(void *owner)
{
    struct probe *probe = owner;

    error_format(&probe->failure, ERR_TIMEOUT, "the probe of this machine got no answer in %d s",
                 PROBE_TIMEOUT_MS / 1000);
    child_kill(probe->child);
}

static void on_ended(void *owner, const struct child_end *end)
{
    struct probe *probe = owner;

    if (!probe->failure.code)
        error_format(&probe->failure, ERR_SYSTEM, "the probe of this machine %s", end->how);
    probe->child = NULL;
}

static void run_probe(uv_loop_t *loop, bool cuda, struct machine *machine, struct probe *probe)
{
    static const struct child_events EVENTS = {on_reply, on_overdue, on_ended};
    Ovd__ChildRequest request = OVD__CHILD_REQUEST__INIT;
    Ovd__Probe body = OVD__PROBE__INIT;

    *machine = (struct machine){0};
    *probe = (struct probe){.machine = machine};
    if (child_start(loop, "probe", &EVENTS, probe, &probe->child, &probe->failure))
        return;
    body.cuda = cuda;
    request.body_case = OVD__CHILD_REQUEST__BODY_PROBE;
    request.probe = &body;
    child_send(probe->child, &request, -1);
    child_set_deadline(probe->child, PROBE_TIMEOUT_MS);
    while (probe->child)
        uv_run(loop, UV_RUN_ONCE);
}

static void add_host_devices(struct machine *machine, const char *model, int count)
{
    struct utsname system;

    uname(&system);
    machine->backend = BACKEND_HOST;
    machine->device_count = count;
    for (int i = 0; i < count; i++) {
        struct device *device = &machine->devices[i];
        *device = (struct device){.index = i, .number = (unsigned)i};
        snprintf(device->name, sizeof device->name, "host%d", i);
        text_copy(device->model, sizeof device->model, *model ? model : system.machine);
        text_copy(device->arch, sizeof device->arch, system.machine);
    }
}

static int keep_devices(struct machine *machine, const char *list, struct error *err)
{
    struct machine all = *machine;
    char *names = alloc_string(list), *rest = names;
    uint64_t kept = 0;
    int rc = 0;

    machine->device_count = 0;
    for (const char *name; !rc && (name = strtok_r(rest, ", ", &rest));) {
        const struct device *device;
        rc = machine_find_device(&all, name, &device, err);
        if (!rc && kept >> device->index & 1)
            rc = error_set(err, ERR_INVALID, "device '%s' is listed twice", name);
        if (!rc) {
            kept |= UINT64_C(1) << device->index;
            machine->devices[machine->device_count] = *device;
            machine->devices[machine->device_count].index = machine->device_count;
            machine->device_count++;
        }
    }
    free(names);
    if (!rc && !kept)
        rc = error_set(err, ERR_INVALID, "the list is empty");
    return rc ? error_set(err, rc, "--devices: %s", err->message) : 0;
}

int machine_probe(uv_loop_t *loop, enum machine_choice choice, const char *devices,
                  struct machine *machine, struct error *err)
{
    struct probe probe;

    run_probe(loop, choice != MACHINE_HOST, machine, &probe);
    machine->backend = BACKEND_CUDA;
    if (!machine->device_count) {
        struct error no_gpu = probe.failure;
        if (choice == MACHINE_CUDA)
            return error_set(err, ERR_UNSUPPORTED, "cannot use the cuda back end: %s",
                             no_gpu.message);
        /* If the driver crashed or hung the probe, ask again about the C compiler alone. */
        if (choice == MACHINE_AUTO && !probe.answered)
            run_probe(loop, false, machine, &probe);
        if (!probe.answered)
            return error_set(err, ERR_SYSTEM, "%s", probe.failure.message);
        if (choice == MACHINE_AUTO)
            text_copy_clean(machine->why_host, sizeof machine->why_host, no_gpu.message);
        add_host_devices(machine, probe.cpu_model, devices ? MACHINE_MAX_DEVICES : 1);
    }
    return devices ? keep_devices(machine, devices, err) : 0;
}

/* nvidia-smi writes a MIG instance's UUID with "MIG-" in place of "GPU-". */
static bool is_named(const struct device *device, const char *name)
{
    size_t skipped =
        strncasecmp(name, "MIG-", 4) == 0 && strncmp(device->name, "GPU-", 4) == 0 ? 4 : 0;

    return strcasecmp(name + skipped, device->name + skipped) == 0;
}

int machine_find_device(const struct machine *machine, const char *name,
                        const struct device **device, struct error *err)
{
    char known[ERROR_MESSAGE_BYTES] = "";
    int64_t number = -1;

    if (*name)
        units_parse_count(name, &number, err);
    for (int i = 0; i < machine->device_count; i++) {
        *device = &machine->devices[i];
        if (!*name || number == (*device)->number || is_named(*device, name))
            return 0;
        text_append(known, sizeof known, "%s%u (%s)", i ? ", " : "", (*device)->number,
                    (*device)->name);
    }
    return error_set(err, ERR_NOT_FOUND, "no device '%.80s': expected %s", name, known);
}
