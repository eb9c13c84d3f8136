#include "tests/client/place.h"

#include <stdio.h>

#include "base/error.h"

#if OVD_HAVE_CUDA
#include "kernels/launch/cuda_driver.h"
#endif

#define ARENA_BYTES (1 << 20)
#define ALIGN 256

static _Alignas(ALIGN) char host_arena[ARENA_BYTES];
static char *arena = host_arena;
static size_t used;

bool place_is_gpu(void)
{
    return arena != host_arena;
}

int64_t place_gpu(void)
{
    return place_is_gpu() ? 0 : OVD_HOST;
}

#if OVD_HAVE_CUDA

static int open_gpu(struct error *err)
{
    CUdeviceptr address = 0;
    CUcontext context;
    CUdevice device;

    if (cuda_load(err))
        return err->code;

    CUresult result = cuda.cuDeviceGet(&device, 0);
    if (!result)
        result = cuda.cuDevicePrimaryCtxRetain(&context, device);
    if (!result)
        result = cuda.cuCtxSetCurrent(context);
    if (!result)
        result = cuda.cuMemAlloc(&address, ARENA_BYTES);
    arena = cuda_pointer(address);
    return cuda_check(result, "opening the GPU", err);
}

#else

static int open_gpu(struct error *err)
{
    return error_set(err, ERR_UNSUPPORTED, "built without the CUDA toolkit");
}

#endif

bool place_open(void)
{
    struct error err;

    if (strcmp(fixture_backend(), "host") == 0 || !open_gpu(&err))
        return true;
    printf("skipped: %s\n", err.message);
    return false;
}

void *place_new_stream(void)
{
    void *stream = NULL;

#if OVD_HAVE_CUDA
    if (place_is_gpu())
        assert_int_equal(cuda.cuStreamCreate((CUstream *)&stream, CU_STREAM_NON_BLOCKING), 0);
#endif
    return stream;
}

void *place_allocate(size_t bytes)
{
    void *memory = arena + used;

    used += (bytes / ALIGN + 1) * ALIGN;
    assert_true(used <= ARENA_BYTES);
    return memory;
}

bool place_put(void *to, const void *from, size_t bytes, void *stream)
{
    (void)stream;
#if OVD_HAVE_CUDA
    if (place_is_gpu())
        return !cuda.cuMemcpyHtoDAsync((CUdeviceptr)to, from, bytes, stream) &&
               !cuda.cuStreamSynchronize(stream);
#endif
    memcpy(to, from, bytes);
    return true;
}

bool place_get(void *to, const void *from, size_t bytes, void *stream)
{
    (void)stream;
#if OVD_HAVE_CUDA
    if (place_is_gpu())
        return !cuda.cuMemcpyDtoHAsync(to, (CUdeviceptr)from, bytes, stream) &&
               !cuda.cuStreamSynchronize(stream);
#endif
    memcpy(to, from, bytes);
    return true;
}

int place_teardown(void **state)
{
    struct fixture *fixture = *state;

    used = 0;
    /* The driver opens sockets of its own as it goes, which the check for leaks would count. */
    if (place_is_gpu())
        fixture->descriptors = -1;
    return fixture_teardown(state);
}
