/*
 * The safetensors reader. An input is read as a whole file. It is also read as a header, a newline
 * and the data, with the header's length put before it, as few edits would leave that right.
 */
#include <endian.h>
#include <stdio.h>
#include <unistd.h>

#include "base/file.h"
#include "client/ovctl/files/safetensors.h"
#include "tests/fuzz/fuzz.h"

static void check_entry(const struct safetensors_file *file, const struct safetensors_entry *entry,
                        struct bytes contents)
{
    __int128 bytes = ovd_dtype_bytes(entry->dtype);
    struct error err;

    assert(safetensors_dtype_name(entry->dtype));
    assert(entry->layout.rank >= 1 && entry->layout.rank <= OVD_MAX_RANK);
    for (int d = 0; d < entry->layout.rank; d++)
        bytes *= entry->layout.size[d];
    assert(entry->begin <= entry->end && entry->end - entry->begin == bytes);
    assert(entry->end <= contents.size - file->data_start);

    void *copy = alloc_zeroed((size_t)bytes, 1);
    int rc = safetensors_read(file, entry, copy, &err);
    assert(!rc && !memcmp(copy, contents.data + file->data_start + entry->begin, (size_t)bytes));
    free(copy);
}

/* The tensors have names of their own, and tile the data exactly. */
static void check_accepted(const struct safetensors_file *file, struct bytes contents)
{
    uint64_t covered = 0;

    assert(file->data_start <= contents.size);
    for (size_t i = 0; i < file->count; i++) {
        assert(file->entries[i].begin == covered);
        check_entry(file, &file->entries[i], contents);
        covered = file->entries[i].end;
        for (size_t j = 0; j < i; j++)
            assert(strcmp(file->entries[i].name, file->entries[j].name) != 0);
    }
    assert(file->data_start + covered == contents.size);
}

static void read_as_file(struct bytes contents)
{
    struct safetensors_file file;
    struct error err;
    char path[32];
    int fd = file_from_memory(contents.data, contents.size, &err);

    assert(fd >= 0);
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);

    int rc = safetensors_open(path, &file, &err);
    if (rc) {
        fuzz_check_refusal(rc, &err, path);
        assert(rc != ERR_SYSTEM);
    } else {
        check_accepted(&file, contents);
    }
    safetensors_close(&file);
    close(fd);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct bytes rest = {data, size}, header = fuzz_take_until(&rest, '\n');
    uint64_t length = htole64(header.size);
    size_t total = sizeof length + header.size + rest.size;
    uint8_t *contents = alloc_zeroed(total, 1);

    read_as_file((struct bytes){data, size});
    memcpy(contents, &length, sizeof length);
    memcpy(contents + sizeof length, header.data, header.size);
    memcpy(contents + sizeof length + header.size, rest.data, rest.size);
    read_as_file((struct bytes){contents, total});
    free(contents);
    return 0;
}
