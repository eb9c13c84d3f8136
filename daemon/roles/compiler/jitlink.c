/* Builds PTX into machine code, so that the driver never has to. nvJitLink is loaded on demand. */
#include <dlfcn.h>
#include <stdlib.h>

#include <nvJitLink.h>

#include "base/alloc.h"
#include "base/array.h"
#include "base/text.h"
#include "daemon/roles/compiler/cuda_library.h"
#include "daemon/roles/compiler/toolchain.h"

#define JITLINK_FUNCTIONS(X) \
    X(Create)                \
    X(Destroy)               \
    X(AddData)               \
    X(Complete)              \
    X(GetErrorLogSize)       \
    X(GetErrorLog)           \
    X(GetInfoLogSize)        \
    X(GetInfoLog)            \
    X(GetLinkedCubinSize)    \
    X(GetLinkedCubin)

static struct {
#define X(name) __typeof__(nvJitLink##name) *(name);
    JITLINK_FUNCTIONS(X)
#undef X
} jit;

/* nvJitLink.h only has inline wrappers. Every 12.x or 13.x library exports these names. */
static void *find(void *library, const char *function, int major)
{
    char name[64];

    snprintf(name, sizeof name, "__nvJitLink%s_%d_0", function, major);
    return dlsym(library, name);
}

static bool take_functions(void *library, int major)
{
    bool whole = true;

#define X(function) whole = whole && (jit.function = find(library, #function, major));
    JITLINK_FUNCTIONS(X)
#undef X
    return whole;
}

/* It goes with NVRTC, since an earlier version could not read NVRTC's PTX. */
static int load(struct error *err)
{
    struct cuda_library library = {"nvJitLink", "nvjitlink", toolchain_cuda_major(),
                                   take_functions};

    return cuda_library_load(&library, "nvJitLink", err);
}

static void copy_logs(nvJitLinkHandle linker, struct toolchain_output *output)
{
    size_t error_size = 0, info_size = 0;

    jit.GetErrorLogSize(linker, &error_size);
    jit.GetInfoLogSize(linker, &info_size);
    char *log = alloc_zeroed(error_size + info_size + 2, 1);
    jit.GetErrorLog(linker, log);
    jit.GetInfoLog(linker, log + strlen(log));
    text_copy(output->log, sizeof output->log, log);
    free(log);
}

int toolchain_compile_ptx(const Ovd__Compile *job, const char *ptx, struct toolchain_output *output,
                          struct error *err)
{
    nvJitLinkHandle linker;
    char arch[32];
    /* As with NVRTC, a hit in its own cache would leave the log empty. */
    const char *options[] = {arch, "-Xptxas=-v", "-no-cache"};

    if (load(err))
        return err->code;
    snprintf(arch, sizeof arch, "-arch=sm_%d%s", job->sm, toolchain_arch_suffix(job->sm));
    if (jit.Create(&linker, ARRAY_COUNT(options), options))
        return error_set(err, ERR_SYSTEM, "nvJitLink cannot compile for sm_%d", job->sm);

    bool failed = jit.AddData(linker, NVJITLINK_INPUT_PTX, ptx, strlen(ptx) + 1, job->source) ||
                  jit.Complete(linker) || jit.GetLinkedCubinSize(linker, &output->size);
    if (!failed) {
        output->code = alloc_zeroed(output->size + 1, 1);
        jit.GetLinkedCubin(linker, output->code);
    }
    copy_logs(linker, output);
    jit.Destroy(&linker);
    return failed ? toolchain_blame_source(job, output->log, err) : 0;
}
