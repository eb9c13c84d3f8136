/* Builds CUDA kernels into machine code for one architecture. NVRTC is loaded on demand. */
#include <dlfcn.h>
#include <nvrtc.h>
#include <stdlib.h>
#include <sys/stat.h>

#include <cuda.h>

#include "base/alloc.h"
#include "base/array.h"
#include "base/text.h"
#include "daemon/roles/compiler/cuda_headers.h"
#include "daemon/roles/compiler/cuda_library.h"
#include "daemon/roles/compiler/toolchain.h"

#define NVRTC_FUNCTIONS(X)    \
    X(nvrtcVersion)           \
    X(nvrtcGetErrorString)    \
    X(nvrtcCreateProgram)     \
    X(nvrtcDestroyProgram)    \
    X(nvrtcCompileProgram)    \
    X(nvrtcGetProgramLogSize) \
    X(nvrtcGetProgramLog)     \
    X(nvrtcAddNameExpression) \
    X(nvrtcGetLoweredName)    \
    X(nvrtcGetPTXSize)        \
    X(nvrtcGetPTX)            \
    X(nvrtcGetCUBINSize)      \
    X(nvrtcGetCUBIN)

static struct {
#define X(name) __typeof__(name) *(name);
    NVRTC_FUNCTIONS(X)
#undef X
    int major, minor;
    const char *path; /* NULL until it is loaded */
} nvrtc;

#define OLDEST_CUDA_VERSION 12060
#define INPUT ".source.cu"

#define SIGNATURE_OF "ovd_signature_of(%s)"

extern const char header_parameter_kinds[];

static const char WITHOUT_PRINTF[] =
    "template <class... ovd_types> __device__ int ovd_no_printf(ovd_types...) { return 0; }\n"
    "#define printf ovd_no_printf\n";

/* One run of NVRTC. */
struct attempt {
    const Ovd__Compile *job;
    enum toolchain_edition edition;
    bool asks_kinds;             /* with parameter_kinds.cuh */
    struct cuda_toolkit toolkit; /* looked for only if the job has system_headers */
    nvrtcProgram program;
};

static const char *const FLAGS[] = {"--std=c++17", "--ptxas-options=-v"};

static bool take_functions(void *library, int major)
{
    bool whole = true;

    (void)major;
#define X(function) whole = whole && (nvrtc.function = dlsym(library, #function));
    NVRTC_FUNCTIONS(X)
#undef X
    return whole && !nvrtc.nvrtcVersion(&nvrtc.major, &nvrtc.minor);
}

static bool take_if_recent(void *library, int major)
{
    return take_functions(library, major) &&
           1000 * nvrtc.major + 10 * nvrtc.minor >= OLDEST_CUDA_VERSION;
}

/* NVRTC loads this library by name, and may not look in its own folder or this program's RUNPATH.
 */
static void load_builtins(void)
{
    const char *slash = strrchr(nvrtc.path, '/');
    int folder_length = slash ? (int)(slash + 1 - nvrtc.path) : 0;
    char *path = alloc_format("%.*slibnvrtc-builtins.so.%d.%d", folder_length, nvrtc.path,
                              nvrtc.major, nvrtc.minor);

    if (!dlopen(path, RTLD_NOW))
        dlopen(path + folder_length, RTLD_NOW);
    free(path);
}

static int load(struct error *err)
{
    struct cuda_library library = {"nvrtc", "cuda_nvrtc", CUDA_VERSION / 1000, take_if_recent};
    Dl_info file;

    if (nvrtc.path)
        return 0;
    if (cuda_library_load(&library, "NVRTC", err)) {
        /* One that is too old for the shipped overrides may still compile others. */
        library.take = take_functions;
        if (cuda_library_load(&library, "NVRTC", err))
            return err->code;
    }
    nvrtc.path = dladdr(nvrtc.nvrtcVersion, &file) ? file.dli_fname : "";
    load_builtins();
    return 0;
}

int toolchain_cuda_major(void)
{
    struct error ignored;

    return load(&ignored) ? CUDA_VERSION / 1000 : nvrtc.major;
}

void toolchain_identify_nvrtc(struct compiler_info *info)
{
    struct stat file = {0};
    struct digest digest;
    struct error err;
    struct cuda_toolkit toolkit;

    if (load(&err)) {
        text_copy(info->problem, sizeof info->problem, err.message);
        return;
    }
    snprintf(info->version, sizeof info->version, "NVRTC %d.%d", nvrtc.major, nvrtc.minor);
    info->cuda_version = 1000 * nvrtc.major + 10 * nvrtc.minor;
    if (info->cuda_version < OLDEST_CUDA_VERSION)
        snprintf(info->problem, sizeof info->problem,
                 "%s is too old for the shipped overrides, which require 12.6: install a later "
                 "one, and name its folder in OVD_CUDA_PATH",
                 info->version);
    /* NVRTC does not tell its patch level, so the library's size stands in for that. */
    stat(nvrtc.path, &file);
    digest_begin(&digest);
    digest_add_text(&digest, info->version);
    digest_add(&digest, &file.st_size, sizeof file.st_size);
    for (size_t i = 0; i < ARRAY_COUNT(FLAGS); i++)
        digest_add_text(&digest, FLAGS[i]);
    digest_end(&digest, info->identity);
    cuda_headers_find(nvrtc.path, nvrtc.major, nvrtc.minor, &toolkit);
    cuda_headers_identify(&toolkit, info->headers_identity);
}

static bool has_file(const Ovd__Compile *job, const char *name)
{
    for (size_t i = 0; i < job->n_files; i++) {
        if (strcmp(job->files[i]->name, name) == 0)
            return true;
    }
    return false;
}

static char *copy_source(const struct attempt *attempt, const Ovd__SourceFile *file)
{
    char *own = toolchain_copy_source(file, "", &(size_t){0});
    char *source =
        alloc_format("%s%s%s", attempt->asks_kinds ? header_parameter_kinds : "",
                     attempt->edition == TOOLCHAIN_WITHOUT_DEBUGGING ? WITHOUT_PRINTF : "", own);

    free(own);
    return source;
}

static nvrtcResult create(struct attempt *attempt)
{
    const Ovd__Compile *job = attempt->job;
    size_t count = job->n_files + PUBLIC_HEADER_COUNT + CUDA_HEADERS_STANDARD_COUNT;
    const char **names = alloc_zeroed(count, sizeof *names);
    char **texts = alloc_zeroed(count, sizeof *texts), *source = NULL;
    int headers = 0;

    for (; headers < PUBLIC_HEADER_COUNT; headers++) {
        names[headers] = public_headers[headers].name;
        texts[headers] = alloc_string(public_headers[headers].text);
    }
    for (int i = 0; job->system_headers && i < CUDA_HEADERS_STANDARD_COUNT; i++) {
        struct public_header standard = cuda_headers_standard(i);

        if (!has_file(job, standard.name)) {
            names[headers] = standard.name;
            texts[headers++] = alloc_string(standard.text);
        }
    }
    for (size_t i = 0; i < job->n_files; i++) {
        const Ovd__SourceFile *file = job->files[i];

        if (!source && strcmp(file->name, job->source) == 0) {
            source = copy_source(attempt, file);
        } else {
            names[headers] = file->name;
            texts[headers++] = alloc_format("%.*s", (int)file->data.len,
                                            file->data.len ? (const char *)file->data.data : "");
        }
    }

    nvrtcResult result = nvrtc.nvrtcCreateProgram(&attempt->program, source, INPUT, headers,
                                                  (const char *const *)texts, names);
    while (headers)
        free(texts[--headers]);
    free(source);
    free(texts);
    free(names);
    return result;
}

static nvrtcResult compile(const struct attempt *attempt)
{
    enum { MAX_OTHER_OPTIONS = 6 };
    const Ovd__Compile *job = attempt->job;
    const char *options[ARRAY_COUNT(FLAGS) + MAX_OTHER_OPTIONS + OVD_MAX_DEFINES];
    size_t count = ARRAY_COUNT(FLAGS);
    char arch[48], toolkit[PATH_MAX + 8], cccl[PATH_MAX + 8];

    memcpy(options, FLAGS, sizeof FLAGS);
    snprintf(arch, sizeof arch, "--gpu-architecture=sm_%d%s", job->sm,
             toolchain_arch_suffix(job->sm));
    options[count++] = arch;
    /* From 12.9 NVRTC has a cache of its own, and a hit in it leaves the log empty. */
    if (nvrtc.major * 100 + nvrtc.minor >= 1209)
        options[count++] = "--no-cache";
    if (attempt->edition == TOOLCHAIN_WITHOUT_DEBUGGING)
        options[count++] = "-DNDEBUG";
    /* NVRTC refuses host functions, which ovd_half.h and cuda.h declare. */
    if (job->system_headers)
        options[count++] = "--device-as-default-execution-space";
    if (*attempt->toolkit.folder) {
        snprintf(toolkit, sizeof toolkit, "-I%s", attempt->toolkit.folder);
        snprintf(cccl, sizeof cccl, "-I%s/cccl", attempt->toolkit.folder);
        options[count++] = toolkit;
        options[count++] = cccl;
    }
    for (size_t i = 0; i < job->n_defines; i++)
        options[count++] = job->defines[i];
    return nvrtc.nvrtcCompileProgram(attempt->program, (int)count, options);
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

static nvrtcResult run(struct attempt *attempt, struct toolchain_output *output)
{
    nvrtcResult result = create(attempt);

    if (result)
        return result;
    for (size_t i = 0; attempt->asks_kinds && i < attempt->job->n_kernels; i++) {
        char *expression = alloc_format(SIGNATURE_OF, attempt->job->kernels[i]);

        nvrtc.nvrtcAddNameExpression(attempt->program, expression);
        free(expression);
    }
    result = compile(attempt);
    copy_log(attempt->program, output);
    return result;
}

/* The mangled name has "Li", a digit and "E" for each parameter. */
static void collect_kinds(nvrtcProgram program, const char *kernel,
                          uint8_t kinds[SIGNATURE_MAX_PARAMETERS])
{
    char *expression = alloc_format(SIGNATURE_OF, kernel);
    const char *at = "";

    nvrtc.nvrtcGetLoweredName(program, expression, &at);
    for (size_t i = 0; i < SIGNATURE_MAX_PARAMETERS && (at = strstr(at, "Li")); i++) {
        at += strlen("Li");
        kinds[i] = (uint8_t)(*at - '0');
    }
    free(expression);
}

static int collect(const struct attempt *attempt, struct toolchain_output *output,
                   struct error *err)
{
    size_t ptx_size = 0;

    if (nvrtc.nvrtcGetCUBINSize(attempt->program, &output->size) || !output->size)
        return error_set(err, ERR_INVALID, "NVRTC made no machine code");
    output->code = alloc_zeroed(output->size, 1);
    nvrtc.nvrtcGetCUBIN(attempt->program, output->code);
    for (size_t i = 0; attempt->asks_kinds && i < attempt->job->n_kernels; i++)
        collect_kinds(attempt->program, attempt->job->kernels[i], output->parameter_kinds[i]);
    output->has_parameter_kinds = attempt->asks_kinds;
    if (!nvrtc.nvrtcGetPTXSize(attempt->program, &ptx_size)) {
        output->ptx = alloc_zeroed(ptx_size + 1, 1);
        nvrtc.nvrtcGetPTX(attempt->program, output->ptx);
    }
    return 0;
}

int toolchain_compile_cuda(const Ovd__Compile *job, enum toolchain_edition edition,
                           struct toolchain_output *output, struct error *err)
{
    struct attempt attempt = {job, edition, .asks_kinds = edition == TOOLCHAIN_AS_WRITTEN};
    int rc = load(err);

    if (rc)
        return rc;
    if (job->system_headers)
        cuda_headers_find(nvrtc.path, nvrtc.major, nvrtc.minor, &attempt.toolkit);

    nvrtcResult result = run(&attempt, output);
    /*
     * Asking for the kinds fails if a kernel is absent, is in a namespace, or shares its name.
     * NVRTC puts the question in a file of this name.
     */
    if (result && attempt.asks_kinds && strstr(output->log, "__nv_name_map")) {
        nvrtc.nvrtcDestroyProgram(&attempt.program);
        attempt.asks_kinds = false;
        result = run(&attempt, output);
    }
    if (!result)
        rc = collect(&attempt, output, err);
    else if (result != NVRTC_ERROR_COMPILATION)
        rc = error_set(err, ERR_SYSTEM, "NVRTC %d.%d cannot compile for sm_%d: %s: %.*s",
                       nvrtc.major, nvrtc.minor, job->sm, nvrtc.nvrtcGetErrorString(result),
                       (int)strcspn(output->log, "\n"), output->log);
    else if (job->system_headers && cuda_headers_blame_machine(&attempt.toolkit, output->log, err))
        rc = err->code;
    else
        rc = toolchain_blame_source(job, output->log, err);
    if (attempt.program)
        nvrtc.nvrtcDestroyProgram(&attempt.program);
    return rc;
}
