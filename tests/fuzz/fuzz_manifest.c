/*
 * The manifest loader, and the readers of the prebuilt code that a manifest can name. An input is
 * override.yaml and then, after a NUL, the file `prebuilt`. A manifest in UTF-16, which has NULs
 * of its own, is the whole input.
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

/* Stands in for the file system: a folder exists if its path ends in "shared". */
static int add_folder(struct override *override, const char *folder, struct error *err)
{
    assert(*folder == '/');
    if (strcmp(basename(folder), "shared") != 0)
        return error_set(err, ERR_NOT_FOUND, "%s: no such folder", folder);
    if (!override_find_file(override, "shared.c"))
        add_file(override, "shared.c", (struct bytes){(const uint8_t *)"", 0});
    return 0;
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
    const struct override_file *file = override_find_file(override, override->source);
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
    const struct override_file *source = override_find_file(override, override->source);

    /* The name becomes part of paths, and the first letter keeps it from being "..". */
    assert(*override->name && *override->name != '.' && !strchr(override->name, '/'));
    assert(fuzz_is_printable(override->name) && fuzz_is_printable(override->description));
    assert(override->op && override->backend < BACKEND_COUNT);
    assert(abs(override->priority) <= MANIFEST_MAX_PRIORITY);
    assert(strstr(override_find_file(override, override->planner)->name, ".c"));
    assert(binary_has_magic(source->data, source->size) == (override->binary != NULL));
    if (override->binary)
        check_binary(override);
}

/* Reads the snapshot again, as a copy of it would be read: with no other folder to include. */
static void check_copy(const struct override *original)
{
    struct override *copy = alloc_zeroed(1, sizeof *copy);
    struct error err;

    copy->path = alloc_string(FOLDER);
    copy->files = alloc_zeroed(original->file_count, sizeof *copy->files);
    for (size_t i = 0; i < original->file_count; i++) {
        const struct override_file *file = &original->files[i];
        add_file(copy, file->name, (struct bytes){(const uint8_t *)file->data, file->size});
    }

    int rc = manifest_read(copy, NULL, &err);
    assert(!rc);
    assert(strcmp(copy->name, original->name) == 0 && strcmp(copy->source, original->source) == 0);
    assert(strcmp(copy->description, original->description) == 0);
    override_free(copy);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const char *const SOURCES[] = {"kernel.c", "kernel.cu", "planner.c"};
    struct override *override = alloc_zeroed(1, sizeof *override);
    struct bytes rest = {data, size};
    bool utf16 = size >= 2 && data[0] >= 0xfe;
    struct error err;

    override->path = alloc_string(FOLDER);
    override->files = alloc_zeroed(OVERRIDE_MAX_FILES, sizeof *override->files);
    for (size_t i = 0; i < ARRAY_COUNT(SOURCES); i++)
        add_file(override, SOURCES[i], (struct bytes){data, 0});
    add_file(override, MANIFEST_NAME, utf16 ? rest : fuzz_take_until(&rest, '\0'));
    add_file(override, "prebuilt", rest);

    int rc = manifest_read(override, add_folder, &err);
    if (rc) {
        fuzz_check_refusal(rc, &err, FOLDER "/" MANIFEST_NAME ":");
        assert(fuzz_is_printable(err.message));
    } else {
        check_accepted(override);
        check_copy(override);
    }
    override_free(override);
    return 0;
}
