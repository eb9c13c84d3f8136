/* The probe process: finds the GPUs and the compilers' versions, which can hang or crash. */
#include <stdio.h>

#include "base/log.h"
#include "daemon/children/child.h"
#include "daemon/children/machine.h"
#include "daemon/roles/compiler/toolchain.h"
#include "daemon/roles/role.h"
#include "daemon/roles/sandbox/sandbox.h"
#include "proto/frame.h"

#if OVD_HAVE_CUDA
#include "kernels/launch/cuda_driver.h"

static int describe_gpu(int ordinal, struct device *gpu, struct error *err)
{
    CUdevice device;
    CUresult result = cuda.cuDeviceGet(&device, ordinal);

    if (!result)
        result = cuda.cuDeviceGetName(gpu->model, sizeof gpu->model, device);
    if (cuda_check(result, "querying a GPU", err) || cuda_device_target(device, &gpu->target, err))
        return err->code;
    gpu->is_exclusive = cuda_device_is_exclusive(device);
    gpu->is_under_mps = cuda_device_is_under_mps(device);
    return cuda_device_uuid(device, gpu->name, err);
}

static int find_gpus(struct machine *machine, struct error *err)
{
    int count = 0, version = 0;
    int rc = cuda_load(err);

    if (!rc)
        rc = cuda_check(cuda.cuDeviceGetCount(&count), "cuDeviceGetCount", err);
    if (rc)
        return rc;
    cuda.cuDriverGetVersion(&version);
    machine->driver_version = version;
    if (version / 1000 < CUDA_VERSION / 1000)
        return error_set(
            err, ERR_UNSUPPORTED,
            "the driver is for CUDA %d, and this build needs %d: update the driver, or "
            "install ovd from source on this machine with pip's --no-cache-dir",
            version / 1000, CUDA_VERSION / 1000);
    snprintf(machine->driver, sizeof machine->driver, "CUDA %d.%d", version / 1000,
             version % 1000 / 10);
    for (int i = 0; !rc && i < count && i < MACHINE_MAX_DEVICES; i++)
        rc = describe_gpu(i, &machine->devices[i], err);
    if (!rc)
        machine->device_count = count < MACHINE_MAX_DEVICES ? count : MACHINE_MAX_DEVICES;
    toolchain_identify_nvrtc(&machine->nvrtc);
    return rc;
}
#else
static int find_gpus(struct machine *machine, struct error *err)
{
    (void)machine;
    return error_set(err, ERR_UNSUPPORTED, "ovd was built without the CUDA toolkit");
}
#endif

static void read_cpu_model(char model[96])
{
    FILE *file = fopen("/proc/cpuinfo", "re");
    char line[256];

    while (file && fgets(line, sizeof line, file) &&
           sscanf(line, "model name : %95[^\n]", model) != 1)
        ;
    if (file)
        fclose(file);
}

static Ovd__Compiler compiler_message(struct compiler_info *info)
{
    Ovd__Compiler message = OVD__COMPILER__INIT;

    message.version = info->version;
    message.identity = info->identity;
    message.headers_identity = info->headers_identity;
    message.problem = info->problem;
    message.cuda_version = info->cuda_version;
    return message;
}

int role_probe(void)
{
    Ovd__ChildReply reply = OVD__CHILD_REPLY__INIT;
    Ovd__Probed found = OVD__PROBED__INIT;
    Ovd__ProbedDevice gpus[MACHINE_MAX_DEVICES], *list[MACHINE_MAX_DEVICES];
    struct machine machine = {0};
    struct sandbox_gaps gaps;
    struct error err, sandbox_err;
    char cpu_model[96] = "";
    int fd;
    Ovd__ChildRequest *request = role_receive(&fd);

    if (request->body_case != OVD__CHILD_REQUEST__BODY_PROBE)
        return 1;
    read_cpu_model(cpu_model);
    toolchain_identify_cc(&machine.cc);
    if (request->probe->cuda && find_gpus(&machine, &err))
        found.cuda_problem = err.message;
    frame_free(request);
    /*
     * Entering the sandbox shows what the other children will get. It comes last because the driver
     * may first have to run nvidia-modprobe, which is setuid, to make its device files.
     */
    if (sandbox_enter(SANDBOX_HOST_CODE, NULL, &gaps, &sandbox_err)) {
        log_error("%s", sandbox_err.message);
        return 1;
    }
    found.sandbox_features = (uint32_t)gaps.feature_count;
    found.sandbox_gaps = gaps.text;

    for (int i = 0; i < machine.device_count; i++) {
        list[i] = &gpus[i];
        ovd__probed_device__init(&gpus[i]);
        gpus[i].uuid = machine.devices[i].name;
        gpus[i].model = machine.devices[i].model;
        gpus[i].exclusive = machine.devices[i].is_exclusive;
        gpus[i].mps = machine.devices[i].is_under_mps;
        gpus[i].target = CHILD_BYTES(&machine.devices[i].target);
    }
    Ovd__Compiler cc = compiler_message(&machine.cc), nvrtc = compiler_message(&machine.nvrtc);
    found.cpu_model = cpu_model;
    found.cc = &cc;
    found.nvrtc = &nvrtc;
    found.driver = machine.driver;
    found.driver_version = machine.driver_version;
    found.gpus = list;
    found.n_gpus = (size_t)machine.device_count;
    reply.probed = &found;
    role_reply(&reply, OVD__CHILD_VERDICT__CHILD_DONE, NULL, -1);
    return 0;
}
