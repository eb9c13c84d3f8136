#include "kernels/launch/cuda_driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "ovd_override.h"

#define SYMBOL_NAME(expanded) #expanded

struct cuda_driver cuda;
static struct error load_error;

static int load(struct error *err)
{
    static const struct {
        const char *name;
        void *slot;
    } SYMBOLS[] = {
#define X(name) {SYMBOL_NAME(name), &cuda.name},
        CUDA_FUNCTIONS(X)
#undef X
    };
    void *library = dlopen("libcuda.so.1", RTLD_NOW);

    if (!library)
        return error_set(err, ERR_UNSUPPORTED, "no CUDA driver: %s", dlerror());
    for (size_t i = 0; i < sizeof SYMBOLS / sizeof *SYMBOLS; i++) {
        void *function = dlsym(library, SYMBOLS[i].name);
        if (!function)
            return error_set(err, ERR_UNSUPPORTED, "the CUDA driver is too old: it lacks %s",
                             SYMBOLS[i].name);
        memcpy(SYMBOLS[i].slot, &function, sizeof function);
    }
    return cuda_check(cuda.cuInit(0), "cuInit", err);
}

static void load_once(void)
{
    load(&load_error);
}

int cuda_load(struct error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;

    pthread_once(&once, load_once);
    if (load_error.code)
        *err = load_error;
    return load_error.code;
}

int cuda_check(CUresult result, const char *what, struct error *err)
{
    const char *name = NULL, *meaning = NULL;

    if (result == CUDA_SUCCESS)
        return 0;
    cuda.cuGetErrorName(result, &name);
    cuda.cuGetErrorString(result, &meaning);
    int code = result == CUDA_ERROR_OUT_OF_MEMORY ? ERR_MEMORY : ERR_DEVICE;
    if (!name || !meaning)
        return error_set(err, code, "%s: CUDA error %d", what, result);
    return error_set(err, code, "%s: %s (%s)", what, name, meaning);
}

int cuda_device_uuid(CUdevice device, char out[CUDA_UUID_BYTES], struct error *err)
{
    CUuuid uuid;
    int rc = cuda_check(cuda.cuDeviceGetUuid_v2(&uuid, device), "cuDeviceGetUuid", err);

    if (rc)
        return rc;
    out += sprintf(out, "GPU");
    for (int i = 0; i < 16; i++) {
        int dash = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
        out += sprintf(out, "%s%02x", dash ? "-" : "", (unsigned char)uuid.bytes[i]);
    }
    return 0;
}

int cuda_find_device(const char *uuid, CUdevice *device, struct error *err)
{
    char found[CUDA_UUID_BYTES];
    int count = 0;
    int rc = cuda_check(cuda.cuDeviceGetCount(&count), "cuDeviceGetCount", err);

    for (int i = 0; !rc && i < count; i++) {
        rc = cuda_check(cuda.cuDeviceGet(device, i), "cuDeviceGet", err);
        if (!rc)
            rc = cuda_device_uuid(*device, found, err);
        if (!rc && strcmp(found, uuid) == 0)
            return 0;
    }
    return rc ? rc : error_set(err, ERR_NOT_FOUND, "%s is not visible to this process", uuid);
}

int cuda_device_target(CUdevice device, struct ovd_target *target, struct error *err)
{
    int major = 0, minor = 0;
    const struct {
        CUdevice_attribute name;
        int *value;
    } attributes[] = {
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, &major},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, &minor},
        {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, &target->multiprocessors},
        {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, &target->max_shared_bytes},
    };
    CUresult result = CUDA_SUCCESS;

    for (size_t i = 0; !result && i < sizeof attributes / sizeof *attributes; i++)
        result = cuda.cuDeviceGetAttribute(attributes[i].value, attributes[i].name, device);
    target->sm = major * 10 + minor;
    return cuda_check(result, "querying a GPU", err);
}

static int attribute_of(CUdevice device, CUdevice_attribute name)
{
    int value = 0;

    cuda.cuDeviceGetAttribute(&value, name, device);
    return value;
}

bool cuda_device_is_under_mps(CUdevice device)
{
    return attribute_of(device, CU_DEVICE_ATTRIBUTE_MPS_ENABLED);
}

/* MPS is usually run in this mode, and its server then holds the one context for everybody. */
bool cuda_device_is_exclusive(CUdevice device)
{
    return attribute_of(device, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE) ==
               CU_COMPUTEMODE_EXCLUSIVE_PROCESS &&
           !cuda_device_is_under_mps(device);
}

int cuda_open_context(const char *uuid, CUdevice *device, CUstream *stream, struct error *err)
{
    CUcontext context;

    if (cuda_load(err) || cuda_find_device(uuid, device, err))
        return err->code;

    CUresult result = cuda.cuDevicePrimaryCtxRetain(&context, *device);
    if (!result)
        result = cuda.cuCtxSetCurrent(context);
    if (!result)
        result = cuda.cuStreamCreate(stream, CU_STREAM_NON_BLOCKING);
    return cuda_check(result, "creating a context", err);
}
