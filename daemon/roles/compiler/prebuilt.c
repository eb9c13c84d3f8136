/* Takes the code for one GPU out of a prebuilt override's cubin or fatbin. */
#include <dlfcn.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "daemon/registry/binary.h"
#include "daemon/roles/compiler/toolchain.h"
#include "daemon/store/cache.h"

/*
 * nvJitLink would unpack a fatbin too, but it drops machine code that is already linked, and says
 * nothing. These two libraries are loaded on demand, as few overrides need them.
 */
static int unpack(const struct binary_image *image, char *out, struct error *err)
{
    bool lz4 = image->packing == BINARY_LZ4;
    void *library = dlopen(lz4 ? "liblz4.so.1" : "libzstd.so.1", RTLD_NOW);
    void *function =
        library ? dlsym(library, lz4 ? "LZ4_decompress_safe" : "ZSTD_decompress") : NULL;
    int (*unpack_lz4)(const char *, char *, int, int) = function;
    size_t (*unpack_zstd)(void *, size_t, const void *, size_t) = function;

    if (!function)
        return error_set(err, ERR_UNSUPPORTED, "is compressed, and needs a library: %s", dlerror());

    size_t size =
        lz4 ? (size_t)unpack_lz4(image->data, out, (int)image->size, (int)image->unpacked_size)
            : unpack_zstd(out, image->unpacked_size, image->data, image->size);
    return size == image->unpacked_size ? 0 : error_set(err, ERR_INVALID, "is damaged");
}

/* The bytes have a NUL after them, which PTX needs. */
static int extract(const struct binary_image *image, char **bytes, struct error *err)
{
    if (image->unpacked_size > CACHE_CODE_LIMIT_BYTES)
        return error_set(err, ERR_INVALID, "unpacks to %zu bytes, over the limit of %d",
                         image->unpacked_size, CACHE_CODE_LIMIT_BYTES);
    *bytes = alloc_zeroed(image->unpacked_size + 1, 1);
    if (image->packing)
        return unpack(image, *bytes, err);
    memcpy(*bytes, image->data, image->size);
    return 0;
}

static int choose(const Ovd__Compile *job, struct binary *binary, struct binary_image *image,
                  struct error *err)
{
    if (job->n_defines)
        return error_set(err, ERR_INVALID,
                         "is prebuilt, so the plan's %s can have no effect: pass it as an "
                         "argument, or launch a kernel that was built for it",
                         job->defines[0]);
    for (size_t i = 0; i < job->n_files; i++) {
        const Ovd__SourceFile *file = job->files[i];
        if (strcmp(file->name, job->source) == 0 &&
            binary_parse(binary, (const char *)file->data.data, file->data.len, err))
            return ERR_INVALID;
    }

    const struct binary_image *best = binary_choose(binary, job->sm);
    if (!best)
        return error_set(err, ERR_INVALID, "has no code for sm_%d", job->sm);
    *image = *best;
    return 0;
}

/* Any PTX that the file has, for the types of the kernels' parameters. NULL if it has none. */
static char *extract_some_ptx(const struct binary *binary)
{
    struct error ignored;

    for (size_t i = 0; i < binary->count; i++) {
        char *ptx = NULL;

        if (binary->images[i].ptx && !extract(&binary->images[i], &ptx, &ignored))
            return ptx;
        free(ptx);
    }
    return NULL;
}

int toolchain_take_prebuilt(const Ovd__Compile *job, struct toolchain_output *output,
                            struct error *err)
{
    struct binary binary = {0};
    struct binary_image image;
    char *bytes = NULL;
    int rc = choose(job, &binary, &image, err);

    if (!rc)
        rc = extract(&image, &bytes, err);
    if (rc) {
        free(bytes);
        return error_set(err, rc, "%s %s", job->source, err->message);
    }
    if (image.ptx) {
        output->ptx = bytes;
        return toolchain_compile_ptx(job, bytes, output, err);
    }
    output->code = bytes;
    output->size = image.unpacked_size;
    output->ptx = extract_some_ptx(&binary);
    return 0;
}
