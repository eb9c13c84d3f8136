/* The call_device for a CUDA context of the caller's. */
#include "client/lib/lease/call_device.h"

#if OVD_HAVE_CUDA

#include <sys/mman.h>
#include <sys/stat.h>

#include "kernels/launch/cuda_launch.h"

static int describe(struct call_device *device, struct error *err)
{
    CUdevice gpu = 0;
    CUresult result = cuda.cuCtxGetCurrent((CUcontext *)&device->context);

    if (!result)
        result = cuda.cuCtxGetDevice(&gpu);
    if (cuda_check(result, "querying the context", err) ||
        cuda_device_target(gpu, &device->target, err))
        return err->code;
    return cuda_device_uuid(gpu, device->name, err);
}

static int enter(const struct call_device *device, struct error *err)
{
    return cuda_check(cuda.cuCtxPushCurrent(device->context), "cuCtxPushCurrent", err);
}

static void leave(void)
{
    CUcontext left;

    cuda.cuCtxPopCurrent(&left);
}

/* The relaxed mode keeps a load from invalidating a graph capture, in this thread or another. */
static int load_image(const void *image, void **code, struct error *err)
{
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;

    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    CUresult result = cuda.cuModuleLoadData((CUmodule *)code, image);
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    return cuda_check(result, "loading the code", err);
}

static int load(int fd, const struct op *op, void **code, bool *may_assert, struct error *err)
{
    static const char ASSERT[] = "__assertfail";
    struct stat info;

    *may_assert = false;
    if (fd < 0)
        return load_image(op->reference[BACKEND_CUDA].cuda_image, code, err);

    void *image = fstat(fd, &info)
                      ? MAP_FAILED
                      : mmap(NULL, (size_t)info.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
    if (image == MAP_FAILED)
        return error_set(err, ERR_SYSTEM, "cannot map the code: %m");
    *may_assert = memmem(image, (size_t)info.st_size, ASSERT, sizeof ASSERT) != NULL;

    int rc = load_image(image, code, err);
    munmap(image, (size_t)info.st_size);
    return rc;
}

/* The driver may put off loading a kernel until this look-up, so it needs the relaxed mode too. */
static int prepare(void *code, const struct op *op, const struct ovd_plan *plan, void **kernels,
                   struct error *err)
{
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;

    (void)op;
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    int rc = cuda_launch_prepare(code, plan, (CUfunction *)kernels, err);
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    return rc;
}

static int launch(const struct ovd_plan *plan, void *const *kernels,
                  const struct ovd_problem *problem, const struct plan_memory *memory, void *stream,
                  struct error *err)
{
    return cuda_check(cuda_launch(plan, (const CUfunction *)kernels, problem, memory, stream),
                      "launching", err);
}

/* The query fails on the default stream while a stream that it would wait for is capturing. */
static bool is_capturing(void *stream)
{
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    CUresult result = cuda.cuStreamIsCapturing(stream, &status);

    return result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT || status != CU_STREAM_CAPTURE_STATUS_NONE;
}

static int copy(void *to, const void *from, uint64_t bytes, void *stream, struct error *err)
{
    return cuda_check(cuda.cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, bytes, stream),
                      "copying a tensor", err);
}

static int finish(void *stream, struct error *err)
{
    return cuda_check(cuda.cuStreamSynchronize(stream), "waiting for the stream", err);
}

/* Once a context has a sticky error, any driver call may return it, even the push. */
static uint32_t fault(const struct call_device *device, bool may_assert)
{
    CUresult result = cuda.cuCtxPushCurrent(device->context);

    if (!result) {
        result = cuda.cuStreamQuery(NULL);
        leave();
    }
    switch (result) {
    case CUDA_ERROR_ILLEGAL_ADDRESS:
    case CUDA_ERROR_LAUNCH_TIMEOUT:
    case CUDA_ERROR_HARDWARE_STACK_ERROR:
    case CUDA_ERROR_ILLEGAL_INSTRUCTION:
    case CUDA_ERROR_MISALIGNED_ADDRESS:
    case CUDA_ERROR_INVALID_ADDRESS_SPACE:
    case CUDA_ERROR_INVALID_PC:
    case CUDA_ERROR_LAUNCH_FAILED:
        return result;
    /* Frameworks assert on a bad index. A kernel with no assertion must not be blamed for that. */
    case CUDA_ERROR_ASSERT:
        return may_assert ? result : 0;
    default:
        return 0;
    }
}

/* Without timing, an event only notes where the stream is, and gives the GPU no work. */
static bool record_event(void **event, void *stream)
{
    if (!*event && cuda.cuEventCreate((CUevent *)event, CU_EVENT_DISABLE_TIMING)) {
        *event = NULL;
        return false;
    }
    return !cuda.cuEventRecord(*event, stream);
}

/*
 * A primary context keeps its handle when it is reset, so only the id shows that its events are
 * gone. In the default mode, a query would invalidate another thread's capture.
 */
static CUresult in_context(const struct call_device *device, uint64_t context,
                           CUresult (*use)(void *argument), void *argument)
{
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    unsigned long long id = 0;

    if (cuda.cuCtxGetId(device->context, &id) || id + 1 != context ||
        cuda.cuCtxPushCurrent(device->context))
        return CUDA_ERROR_INVALID_CONTEXT;
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    CUresult result = use(argument);
    cuda.cuThreadExchangeStreamCaptureMode(&mode);
    leave();
    return result;
}

static CUresult query(void *event)
{
    return cuda.cuEventQuery(event);
}

static enum event_state query_event(const struct call_device *device, uint64_t context, void *event)
{
    CUresult result = in_context(device, context, query, event);

    return !result ? EVENT_PASSED : result == CUDA_ERROR_NOT_READY ? EVENT_PENDING : EVENT_FAILED;
}

static CUresult destroy(void *event)
{
    return cuda.cuEventDestroy(event);
}

static void destroy_event(const struct call_device *device, uint64_t context, void *event)
{
    in_context(device, context, destroy, event);
}

static CUresult record_on_default_stream(void *place)
{
    return !is_capturing(NULL) && record_event(place, NULL) ? 0 : CUDA_ERROR_NOT_PERMITTED;
}

static bool record_default_event(const struct call_device *device, uint64_t context, void **event)
{
    return !in_context(device, context, record_on_default_stream, event);
}

static const struct call_device_ops call_device_cuda = {
    BACKEND_CUDA, describe,     enter,        leave,         load,
    prepare,      launch,       is_capturing, copy,          finish,
    fault,        record_event, query_event,  destroy_event, record_default_event};

static CUresult take_primary_context(int64_t gpu, CUcontext *context)
{
    CUdevice device;
    CUresult result = cuda.cuDeviceGet(&device, (int)gpu);

    if (!result)
        result = cuda.cuDevicePrimaryCtxRetain(context, device);
    return result ? result : cuda.cuCtxSetCurrent(*context);
}

int call_device_find_gpu(int64_t gpu, const struct call_device_ops **device_ops, uint64_t *context,
                         struct error *err)
{
    unsigned long long id = 0;
    CUcontext current;

    if (cuda_load(err))
        return err->code;

    CUresult result = cuda.cuCtxGetCurrent(&current);
    if (!result && !current)
        result = take_primary_context(gpu, &current);
    if (!result)
        result = cuda.cuCtxGetId(current, &id);
    *device_ops = &call_device_cuda;
    *context = id + 1;
    return cuda_check(result, "finding the context", err);
}

#else

int call_device_find_gpu(int64_t gpu, const struct call_device_ops **device_ops, uint64_t *context,
                         struct error *err)
{
    (void)gpu;
    *device_ops = NULL;
    *context = 0;
    return error_set(err, ERR_UNSUPPORTED, "this libovd was built without the CUDA toolkit");
}

#endif
