#include "daemon/store/cache.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/file.h"
#include "daemon/digest.h"

/* Nothing is synced: the checksum catches what a crash leaves behind. */
struct header {
    char format[15];
    char checksum[DIGEST_TEXT_BYTES];
};

/* The checksum covers the name too, so an entry cannot pass for another. */
static struct header header_for(const char *hash, const char *code, size_t size)
{
    struct header header = {.format = "ovd cache 1"};
    struct digest digest;

    digest_begin(&digest);
    digest_add_text(&digest, hash);
    digest_add(&digest, code, size);
    digest_end(&digest, header.checksum);
    return header;
}

static int open_entry(const char *path, const char *hash, const char *entry, size_t size,
                      struct error *err)
{
    if (size > sizeof(struct header)) {
        const char *code = entry + sizeof(struct header);
        struct header expected = header_for(hash, code, size - sizeof expected);
        if (memcmp(entry, &expected, sizeof expected) == 0)
            return file_from_memory(code, size - sizeof expected, err);
    }
    return error_set(err, ERR_INVALID, "%s is damaged", path);
}

int cache_read(const char *folder, const char *hash, struct error *err)
{
    char *path = alloc_format("%s/%s", folder, hash), *entry = NULL;
    size_t size;
    int rc = file_read(path, sizeof(struct header) + CACHE_CODE_LIMIT_BYTES, &entry, &size, err);

    if (!rc)
        rc = open_entry(path, hash, entry, size, err);
    free(entry);
    free(path);
    return rc;
}

int cache_write(const char *folder, const char *hash, int code_fd, struct error *err)
{
    struct stat info;

    if (fstat(code_fd, &info) || info.st_size > CACHE_CODE_LIMIT_BYTES)
        return error_set(err, ERR_LIMIT, "the code of %s is too large to keep", hash);

    size_t size = (size_t)info.st_size;
    char *path = alloc_format("%s/%s", folder, hash);
    char *entry = alloc_zeroed(1, sizeof(struct header) + size),
         *code = entry + sizeof(struct header);
    int rc = pread(code_fd, code, size, 0) == info.st_size
                 ? file_make_folders(folder, 0700, err)
                 : error_set(err, ERR_SYSTEM, "cannot read the code of %s: %m", hash);
    if (!rc) {
        struct header header = header_for(hash, code, size);
        memcpy(entry, &header, sizeof header);
        rc = file_replace(path, entry, sizeof header + size, err);
    }
    free(entry);
    free(path);
    return rc;
}
