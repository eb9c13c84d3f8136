#include "daemon/roles/compiler/cuda_headers.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/array.h"
#include "base/file.h"
#include "base/text.h"

#define HEADER_LIMIT_BYTES (16 << 20)
#define STANDARD_LIBRARY "ovd_standard_library.cuh"

extern const char header_standard_library[];

static const char *const STANDARD_NAMES[] = {
    STANDARD_LIBRARY, "assert.h", "cassert",  "float.h", "cfloat",  "inttypes.h",
    "cinttypes",      "limits.h", "climits",  "math.h",  "cmath",   "stdbool.h",
    "stddef.h",       "cstddef",  "stdint.h", "cstdint", "stdio.h", "cstdio",
    "stdlib.h",       "cstdlib",  "string.h", "cstring",
};
_Static_assert(ARRAY_COUNT(STANDARD_NAMES) == CUDA_HEADERS_STANDARD_COUNT, "a name for each");

/* Where the headers lie, from the folder of NVRTC's library. */
static const char *const LAYOUTS[] = {
    "../include",                 /* a toolkit, conda, or the wheels of CUDA 13 */
    "../../cuda_runtime/include", /* the wheels of CUDA 12 */
    "../../include",              /* Debian */
};

/* NVIDIA splits the headers among packages. The first row that matches a header's name applies. */
static const struct package {
    const char *pattern;
    const char *proof; /* a file that shows the package to be installed */
    const char *deb, *wheel;
} PACKAGES[] = {
    {"crt/*", "crt/host_defines.h", "cuda-crt", "nvidia-cuda-crt"},
    {"cuda/*", "nv/target", "cuda-cccl", "nvidia-cuda-cccl"},
    {"cub/*", "nv/target", "cuda-cccl", "nvidia-cuda-cccl"},
    {"nv/*", "nv/target", "cuda-cccl", "nvidia-cuda-cccl"},
    {"cuda*.h", "cuda_fp16.h", "cuda-cudart-dev", "nvidia-cuda-runtime"},
    {"cooperative_groups*.h", "cuda_fp16.h", "cuda-cudart-dev", "nvidia-cuda-runtime"},
    {"device_*.h", "cuda_fp16.h", "cuda-cudart-dev", "nvidia-cuda-runtime"},
    {"vector_*.h", "cuda_fp16.h", "cuda-cudart-dev", "nvidia-cuda-runtime"},
    {"math_constants.h", "cuda_fp16.h", "cuda-cudart-dev", "nvidia-cuda-runtime"},
    {"mma.h", "cuda_fp16.h", "cuda-cudart-dev", "nvidia-cuda-runtime"},
};

struct public_header cuda_headers_standard(int index)
{
    return (struct public_header){STANDARD_NAMES[index], index ? "#include <" STANDARD_LIBRARY ">\n"
                                                               : header_standard_library};
}

/* NULL if it cannot be read. The caller frees it. */
static char *read_header(const char *folder, const char *name)
{
    char *path = alloc_format("%s/%s", folder, name), *text;
    struct error ignored;
    size_t size;

    if (file_read(path, HEADER_LIMIT_BYTES, &text, &size, &ignored))
        text = NULL;
    free(path);
    return text;
}

/* As 1000 × major + 10 × minor, or 0. */
static long version_in(const char *folder)
{
    static const char DEFINITION[] = "#define CUDART_VERSION";
    char *text = read_header(folder, "cuda_runtime_api.h");
    const char *line = text ? strstr(text, DEFINITION) : NULL;
    long version = line ? strtol(line + strlen(DEFINITION), NULL, 10) : 0;

    free(text);
    return version;
}

void cuda_headers_find(const char *library, int major, int minor, struct cuda_toolkit *toolkit)
{
    *toolkit = (struct cuda_toolkit){major, minor};
    if (!realpath(library, toolkit->library)) {
        text_copy(toolkit->library, sizeof toolkit->library, library);
        return;
    }

    int folder_length = (int)(strrchr(toolkit->library, '/') - toolkit->library);
    for (size_t i = 0; i < ARRAY_COUNT(LAYOUTS) && !*toolkit->folder; i++) {
        char *path = alloc_format("%.*s/%s", folder_length, toolkit->library, LAYOUTS[i]);

        if (version_in(path) != 1000L * major + 10L * minor || !realpath(path, toolkit->folder))
            *toolkit->folder = '\0';
        free(path);
    }
}

/* No header gives its patch level, so the text of those that do the arithmetic stands for it. */
void cuda_headers_identify(const struct cuda_toolkit *toolkit, char identity[DIGEST_TEXT_BYTES])
{
    static const char *const NAMES[] = {"cuda_fp16.h",   "cuda_fp16.hpp", "cuda_bf16.h",
                                        "cuda_bf16.hpp", "cuda_fp8.h",    "cuda_fp8.hpp"};
    struct digest digest;

    digest_begin(&digest);
    digest_add_text(&digest, header_standard_library);
    for (size_t i = 0; *toolkit->folder && i < ARRAY_COUNT(NAMES); i++) {
        char *text = read_header(toolkit->folder, NAMES[i]);

        digest_add_text(&digest, text ? text : "");
        free(text);
    }
    digest_end(&digest, identity);
}

/* CUDA 13 keeps the C++ libraries in the folder cccl. */
static bool is_installed(const struct cuda_toolkit *toolkit, const struct package *package)
{
    char *plain = alloc_format("%s/%s", toolkit->folder, package->proof);
    char *nested = alloc_format("%s/cccl/%s", toolkit->folder, package->proof);
    bool found = *toolkit->folder && (access(plain, R_OK) == 0 || access(nested, R_OK) == 0);

    free(nested);
    free(plain);
    return found;
}

int cuda_headers_blame_machine(const struct cuda_toolkit *toolkit, const char *log,
                               struct error *err)
{
    const char *line = strstr(log, "catastrophic error: ");
    const struct package *package = PACKAGES, *end = PACKAGES + ARRAY_COUNT(PACKAGES);
    char name[64];

    if (!line || sscanf(line, "%*[^\"\n]\"%63[^\"]", name) != 1)
        return 0;
    while (package < end && fnmatch(package->pattern, name, 0) != 0)
        package++;
    if (package == end || is_installed(toolkit, package))
        return 0;

    /* In CUDA 12, the wheels' names have a suffix. */
    return error_set(err, ERR_UNSUPPORTED,
                     "%s of CUDA %d.%d is not installed: install %s-%d-%d, Debian's "
                     "nvidia-cuda-dev or pip's %s%s==%d.%d.*, whichever goes with %s",
                     name, toolkit->major, toolkit->minor, package->deb, toolkit->major,
                     toolkit->minor, package->wheel, toolkit->major == 12 ? "-cu12" : "",
                     toolkit->major, toolkit->minor, toolkit->library);
}
