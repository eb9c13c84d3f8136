#include "tests/bench/bare.h"

#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "tests/bench/measure.h"

#if OVD_HAVE_CUDA
#include "kernels/launch/cuda_driver.h"

static CUfunction kernel;
static CUstream stream;

static void prepare(const char *gpu)
{
    static const char EMPTY[] =
        ".version 7.0\n.target sm_80\n.address_size 64\n.visible .entry empty() { ret; }\n";
    struct error err;
    CUdevice device;
    CUmodule module;

    if (cuda_open_context(gpu, &device, &stream, &err) ||
        cuda_check(cuda.cuModuleLoadData(&module, EMPTY), "loading an empty kernel", &err) ||
        cuda_check(cuda.cuModuleGetFunction(&kernel, module, "empty"), "finding it", &err))
        measure_fail(err.message);
}

static void launch(void)
{
    CUlaunchConfig config = {1, 1, 1, 1, 1, 1, .hStream = stream};

    if (cuda.cuLaunchKernelEx(&config, kernel, NULL, NULL) || cuda.cuStreamSynchronize(stream))
        measure_fail("the empty kernel failed");
}
#endif

static void serve(int socket, const char *gpu)
{
    char message[64];

#if OVD_HAVE_CUDA
    if (gpu)
        prepare(gpu);
#else
    (void)gpu;
#endif
    while (read(socket, message, sizeof message) == sizeof message) {
#if OVD_HAVE_CUDA
        if (gpu)
            launch();
#endif
        if (write(socket, message, sizeof message) < 0)
            break;
    }
}

int bare_start(const char *gpu)
{
    int sockets[2];

    fflush(stdout);
    pid_t pid = socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets) ? -1 : fork();
    if (pid < 0)
        measure_fail("cannot start the bare server");
    if (pid == 0) {
        close(sockets[0]);
        serve(sockets[1], gpu);
        _exit(0);
    }
    close(sockets[1]);
    return sockets[0];
}

void bare_call(int socket)
{
    char message[64] = {0};

    if (write(socket, message, sizeof message) < 0 || read(socket, message, sizeof message) <= 0)
        measure_fail("the bare server has gone");
}
