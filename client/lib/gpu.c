#include "client/lib/gpu.h"

#if OVD_HAVE_CUDA

#include "base/clock.h"
#include "kernels/launch/cuda_vmm.h"

/* A sleep takes longer than most kernels, so a stream is polled without sleeping at first. */
#define STREAM_SPIN_MS 2
#define STREAM_SLEEP_NS 50000

int gpu_map(struct api_call *api, const char *uuid, int fd, uint64_t bytes, void **address)
{
    CUdevice device;
    CUdeviceptr pointer;
    int rc = cuda_load(&api->err);

    if (!rc)
        rc = cuda_find_device(uuid, &device, &api->err);
    if (!rc)
        rc = cuda_vmm_map(device, fd, bytes, &pointer, &api->err);
    if (!rc)
        *address = cuda_pointer(pointer);
    return rc;
}

void gpu_unmap(void *address, uint64_t bytes)
{
    cuda_vmm_unmap((CUdeviceptr)address, bytes);
}

/* It polls, because cuStreamSynchronize takes no deadline. */
int gpu_await_stream(struct api_call *api, void *stream)
{
    uint64_t spin_until_ns = clock_after_ms(STREAM_SPIN_MS);
    int rc = cuda_load(&api->err);

    while (!rc) {
        CUresult result = cuda.cuStreamQuery(stream);

        if (result != CUDA_ERROR_NOT_READY)
            return cuda_check(result, "cuStreamQuery", &api->err);
        if (clock_now_ns() > spin_until_ns)
            nanosleep(&(struct timespec){.tv_nsec = STREAM_SLEEP_NS}, NULL);
        rc = api_call_check_deadline(api, "the stream's earlier work; the request was not sent");
    }
    return rc;
}

#else

static int refuse(struct api_call *api)
{
    return api_call_fail(api, ERR_UNSUPPORTED, "this libovd was built without the CUDA toolkit");
}

int gpu_map(struct api_call *api, const char *uuid, int fd, uint64_t bytes, void **address)
{
    (void)uuid, (void)fd, (void)bytes, (void)address;
    return refuse(api);
}

void gpu_unmap(void *address, uint64_t bytes)
{
    (void)address, (void)bytes;
}

int gpu_await_stream(struct api_call *api, void *stream)
{
    (void)stream;
    return refuse(api);
}

#endif
