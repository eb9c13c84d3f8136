/* The CUDA driver API, loaded on demand so that nothing links against it. Needs OVD_HAVE_CUDA. */
#pragma once

#include <cuda.h>
#include <stdbool.h>

#include "base/error.h"

struct ovd_target;

/* cuda.h's macros rename some of these to versioned symbols, and the table gets the same names. */
#define CUDA_FUNCTIONS(X)                \
    X(cuInit)                            \
    X(cuDriverGetVersion)                \
    X(cuGetErrorName)                    \
    X(cuGetErrorString)                  \
    X(cuDeviceGetCount)                  \
    X(cuDeviceGet)                       \
    X(cuDeviceGetName)                   \
    X(cuDeviceGetAttribute)              \
    X(cuDevicePrimaryCtxRetain)          \
    X(cuCtxSetCurrent)                   \
    X(cuCtxGetDevice)                    \
    X(cuCtxGetCurrent)                   \
    X(cuCtxGetId)                        \
    X(cuCtxPushCurrent)                  \
    X(cuCtxPopCurrent)                   \
    X(cuThreadExchangeStreamCaptureMode) \
    X(cuStreamIsCapturing)               \
    X(cuFuncGetAttribute)                \
    X(cuStreamCreate)                    \
    X(cuStreamQuery)                     \
    X(cuStreamSynchronize)               \
    X(cuEventCreate)                     \
    X(cuEventRecord)                     \
    X(cuEventQuery)                      \
    X(cuEventDestroy)                    \
    X(cuEventElapsedTime)                \
    X(cuModuleLoadData)                  \
    X(cuModuleUnload)                    \
    X(cuModuleGetFunction)               \
    X(cuFuncSetAttribute)                \
    X(cuLaunchKernelEx)                  \
    X(cuTensorMapEncodeTiled)            \
    X(cuMemAlloc)                        \
    X(cuMemFree)                         \
    X(cuMemGetInfo)                      \
    X(cuMemcpyAsync)                     \
    X(cuMemcpyHtoDAsync)                 \
    X(cuMemcpyDtoHAsync)                 \
    X(cuMemcpyDtoDAsync)                 \
    X(cuMemsetD8Async)                   \
    X(cuMemGetAllocationGranularity)     \
    X(cuMemCreate)                       \
    X(cuMemRelease)                      \
    X(cuMemExportToShareableHandle)      \
    X(cuMemImportFromShareableHandle)    \
    X(cuMemAddressReserve)               \
    X(cuMemAddressFree)                  \
    X(cuMemMap)                          \
    X(cuMemUnmap)                        \
    X(cuMemSetAccess)                    \
    X(cuCtxSetLimit)                     \
    X(cuDeviceGetUuid_v2)

struct cuda_driver {
#define X(name) __typeof__(name) *(name);
    CUDA_FUNCTIONS(X)
#undef X
};

/* Valid once cuda_load has succeeded. Call as cuda.cuMemAlloc(...). */
extern struct cuda_driver cuda;

/* Loads the driver and calls cuInit, once. Thread-safe. */
int cuda_load(struct error *err);

/* 0 for CUDA_SUCCESS. Else ERR_MEMORY or ERR_DEVICE, with "what: CUDA_ERROR_... (meaning)". */
int cuda_check(CUresult result, const char *what, struct error *err);

#define CUDA_UUID_BYTES 41

/* "GPU-xxxxxxxx-xxxx-...", as nvidia-smi prints it. A MIG instance has its own UUID there. */
int cuda_device_uuid(CUdevice device, char out[CUDA_UUID_BYTES], struct error *err);
int cuda_find_device(const char *uuid, CUdevice *device, struct error *err);

int cuda_device_target(CUdevice device, struct ovd_target *target, struct error *err);

/* Whether this process would be an MPS client, and so share its faults with other processes. */
bool cuda_device_is_under_mps(CUdevice device);

/* Whether a context of this process would keep every other process off the GPU. */
bool cuda_device_is_exclusive(CUdevice device);

/* Loads the driver, makes the GPU's primary context current, and creates a stream in it. */
int cuda_open_context(const char *uuid, CUdevice *device, CUstream *stream, struct error *err);

/* The driver's addresses are integers, and kernels take pointers. */
static inline void *cuda_pointer(CUdeviceptr address)
{
    return (void *)address; /* NOLINT(performance-no-int-to-ptr) */
}
