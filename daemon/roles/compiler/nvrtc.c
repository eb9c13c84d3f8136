/* Builds CUDA kernels into machine code for one architecture. NVRTC is loaded on demand. */
#include <dlfcn.h>
#include <nvrtc.h>
#include <stdlib.h>
#include <sys/stat.h>

#include <cuda.h>

#include "base/alloc.h"
#include "base/array.h"
#include "base/text.h"
#include "daemon/children/headers.h"
#include "daemon/common/digest.h"
#include "daemon/roles/compiler/toolchain.h"

#define NVRTC_FUNCTIONS(X)    \
    X(nvrtcVersion)           \
    X(nvrtcGetErrorString)    \
    X(nvrtcCreateProgram)     \
    X(nvrtcDestroyProgram)    \
    X(nvrtcCompileProgram)    \
    X(nvrtcGetProgramLogSize) \
    X(nvrtcGetProgramLog)     \
    X(nvrtcGetCUBINSize)      \
    X(nvrtcGetCUBIN)

static struct {
#define X(name) __typeof__(name) *(name);
    NVRTC_FUNCTIONS(X)
#undef X
    int major, minor;
} nvrtc;

#define OLDEST_CUDA_VERSION 12060
#define INPUT ".source.cu"

static const char *const FLAGS[] = {"--std=c++17", "--ptxas-options=-v"};

static int load(struct error *err)
{
    char name[48];

    snprintf(name, sizeof name, "libnvrtc.so.%d", CUDA_VERSION / 1000);
    void *library = dlopen(name, RTLD_NOW);
    bool whole = library != NULL;
#define X(function) whole = whole && (nvrtc.function = dlsym(library, #function));
    NVRTC_FUNCTIONS(X)
#undef X
    if (!whole)
        return error_set(err, ERR_UNSUPPORTED, "cannot load NVRTC: %s", dlerror());
    nvrtc.nvrtcVersion(&nvrtc.major, &nvrtc.minor);
    /* NVRTC loads this by name, and this program's RUNPATH does not apply to that search. */
    snprintf(name, sizeof name, "libnvrtc-builtins.so.%d.%d", nvrtc.major, nvrtc.minor);
    dlopen(name, RTLD_NOW);
    return 0;
}

void toolchain_identify_nvrtc(struct compiler_info *info)
{
    struct stat file = {0};
    struct digest digest;
    struct error err;
    Dl_info library;

    if (load(&err)) {
        text_copy(info->problem, sizeof info->problem, err.message);
        return;
    }
    snprintf(info->version, sizeof info->version, "NVRTC %d.%d", nvrtc.major, nvrtc.minor);
    info->cuda_version = 1000 * nvrtc.major + 10 * nvrtc.minor;
    if (info->cuda_version < OLDEST_CUDA_VERSION)
        snprintf(info->problem, sizeof info->problem,
                 "%s is too old for the shipped overrides, which require 12.6", info->version);
    /* NVRTC does not tell its patch level, so the library's size stands in for that. */
    if (dladdr(nvrtc.nvrtcVersion, &library))
        stat(library.dli_fname, &file);
    digest_begin(&digest);
    digest_add_text(&digest, info->version);
    digest_add(&digest, &file.st_size, sizeof file.st_size);
    for (size_t i = 0; i < ARRAY_COUNT(FLAGS); i++)
        digest_add_text(&digest, FLAGS[i]);
    digest_end(&digest, info->identity);
}

static nvrtcResult create(const Ovd__Compile *job, nvrtcProgram *program)
{
    size_t count = job->n_files + PUBLIC_HEADER_COUNT;
    const char **names = alloc_zeroed(count, sizeof *names);
    char **texts = alloc_zeroed(count, sizeof *texts), *source = NULL;
    int headers = 0;

    for (; headers < PUBLIC_HEADER_COUNT; headers++) {
        names[headers] = public_headers[headers].name;
        texts[headers] = alloc_string(public_headers[headers].text);
    }
    for (size_t i = 0; i < job->n_files; i++) {
        const Ovd__SourceFile *file = job->files[i];

        if (!source && strcmp(file->name, job->source) == 0) {
            source = toolchain_copy_source(file, "", &(size_t){0});
        } else {
            names[headers] = file->name;
            texts[headers++] = alloc_format("%.*s", (int)file->data.len,
                                            file->data.len ? (const char *)file->data.data : "");
        }
    }

    nvrtcResult result = nvrtc.nvrtcCreateProgram(program, source, INPUT, headers,
                                                  (const char *const *)texts, names);
    while (headers)
        free(texts[--headers]);
    free(source);
    free(texts);
    free(names);
    return result;
}

static nvrtcResult compile(const Ovd__Compile *job, nvrtcProgram program)
{
    const char *options[ARRAY_COUNT(FLAGS) + 2 + OVD_MAX_DEFINES];
    size_t count = ARRAY_COUNT(FLAGS);
    char arch[48];

    memcpy(options, FLAGS, sizeof FLAGS);
    snprintf(arch, sizeof arch, "--gpu-architecture=sm_%d%s", job->sm,
             toolchain_arch_suffix(job->sm));
    options[count++] = arch;
    /* From 12.9 NVRTC has a cache of its own, and a hit in it leaves the log empty. */
    if (nvrtc.major * 100 + nvrtc.minor >= 1209)
        options[count++] = "--no-cache";
    for (size_t i = 0; i < job->n_defines; i++)
        options[count++] = job->defines[i];
    return nvrtc.nvrtcCompileProgram(program, (int)count, options);
}

static void copy_log(nvrtcProgram program, struct toolchain_output *output)
{
    size_t size = 0;

    nvrtc.nvrtcGetProgramLogSize(program, &size);
    char *log = alloc_zeroed(size + 1, 1);
    nvrtc.nvrtcGetProgramLog(program, log);
    text_copy(output->log, sizeof output->log, log);
    free(log);
}

static int collect(nvrtcProgram program, struct toolchain_output *output, struct error *err)
{
    if (nvrtc.nvrtcGetCUBINSize(program, &output->size) || !output->size)
        return error_set(err, ERR_INVALID, "NVRTC made no machine code");
    output->code = alloc_zeroed(output->size, 1);
    nvrtc.nvrtcGetCUBIN(program, output->code);
    return 0;
}

int toolchain_compile_cuda(const Ovd__Compile *job, struct toolchain_output *output,
                           struct error *err)
{
    nvrtcProgram program = NULL;
    int rc = load(err);

    if (rc)
        return rc;

    nvrtcResult result = create(job, &program);
    if (!result) {
        result = compile(job, program);
        copy_log(program, output);
    }
    if (!result)
        rc = collect(program, output, err);
    else if (result == NVRTC_ERROR_COMPILATION)
        rc = toolchain_blame_source(job, output->log, err);
    else
        rc = error_set(err, ERR_SYSTEM, "NVRTC %d.%d cannot compile for sm_%d: %s: %.*s",
                       nvrtc.major, nvrtc.minor, job->sm, nvrtc.nvrtcGetErrorString(result),
                       (int)strcspn(output->log, "\n"), output->log);
    if (program)
        nvrtc.nvrtcDestroyProgram(&program);
    return rc;
}
