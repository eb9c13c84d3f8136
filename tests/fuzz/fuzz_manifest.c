/*
 * The manifest loader, and the readers of the prebuilt code that a manifest can name. An input is
 * override.yaml and then, after a NUL, the file `prebuilt`.
 */
#include "base/array.h"
#include "daemon/registry/binary.h"
#include "daemon/registry/cubin.h"
#include "daemon/registry/manifest.h"
#include "tests/fuzz/fuzz.h"

#define FOLDER "/override"

static void add_file(struct override *override, const char *name, struct bytes contents)
{
    override->files[override->file_count++] =
        (struct override_file){alloc_string(name), fuzz_text(contents), contents.size};
}

static const struct override_file *file_named(const struct override *override, const char *name)
{
    for (size_t i = 0; i < override->file_count; i++) {
        if (strcmp(override->files[i].name, name) == 0)
            return &override->files[i];
    }
    abort();
}

static bool is_inside(const char *part, size_t part_size, const char *whole, size_t whole_size)
{
    return part >= whole && part_size <= whole_size &&
           (size_t)(part - whole) <= whole_size - part_size;
}

static void check_kernels(const struct binary_image *image)
{
    struct cubin_kernel kernel;
    struct cubin cubin;
    struct error err;
    int rc = cubin_open(&cubin, image->data, image->size, &err);

    assert(!rc);
    for (size_t cursor = 0; cubin_next_kernel(&cubin, &cursor, &kernel);)
        assert(!*kernel.name ||
               is_inside(kernel.name, strlen(kernel.name) + 1, image->data, image->size));
}

static void check_binary(const struct override *override)
{
    const struct override_file *file = file_named(override, override->source);
    const struct binary *binary = override->binary;
    const struct binary_image *chosen = binary_choose(binary, 90);
    struct failure failure;

    assert(override->backend == BACKEND_CUDA);
    assert(binary->count >= 1 && binary->count <= BINARY_MAX_IMAGES);
    for (const struct binary_image *image = binary->images; image < binary->images + binary->count;
         image++) {
        assert(is_inside(image->data, image->size, file->data, file->size));
        if (!image->ptx && image->packing == BINARY_PLAIN)
            check_kernels(image);
    }
    assert(!chosen || chosen->sm <= 90);
    assert(binary_refuses(override, 90, false, &failure) == (!chosen || chosen->ptx));
}

static void check_accepted(const struct override *override)
{
    const struct override_file *source = file_named(override, override->source);

    /* The name becomes part of paths, and the first letter keeps it from being "..". */
    assert(*override->name && *override->name != '.' && !strchr(override->name, '/'));
    assert(fuzz_is_printable(override->name) && fuzz_is_printable(override->description));
    assert(override->op && override->backend < BACKEND_COUNT);
    assert(abs(override->priority) <= MANIFEST_MAX_PRIORITY);
    assert(strstr(file_named(override, override->planner)->name, ".c"));
    assert(binary_is_meant(source->data, source->size) == (override->binary != NULL));
    if (override->binary)
        check_binary(override);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const char *const SOURCES[] = {"kernel.c", "kernel.cu", "planner.c"};
    struct override *override = alloc_zeroed(1, sizeof *override);
    struct bytes rest = {data, size};
    struct error err;

    override->path = alloc_string(FOLDER);
    override->files = alloc_zeroed(ARRAY_COUNT(SOURCES) + 2, sizeof *override->files);
    for (size_t i = 0; i < ARRAY_COUNT(SOURCES); i++)
        add_file(override, SOURCES[i], (struct bytes){data, 0});
    add_file(override, MANIFEST_NAME, fuzz_take_until(&rest, '\0'));
    add_file(override, "prebuilt", rest);

    int rc = manifest_read(override, &err);
    if (rc) {
        fuzz_check_refusal(rc, &err, FOLDER "/" MANIFEST_NAME ":");
        assert(fuzz_is_printable(err.message));
    } else {
        check_accepted(override);
    }
    override_free(override);
    return 0;
}
