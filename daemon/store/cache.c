#include "daemon/store/cache.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/file.h"
#include "daemon/common/digest.h"
#include "daemon/store/state_lock.h"

#define FORMAT "ovd cache 1"

/* Nothing is synced: the checksum catches what a crash leaves behind. */
struct header {
    char format[15];
    char checksum[DIGEST_TEXT_BYTES];
};

/* The checksum covers the name too, so an entry cannot pass for another. */
static struct header header_for(const char *hash, const char *code, size_t size)
{
    struct header header = {.format = FORMAT};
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
    if (rc >= 0)
        utimensat(AT_FDCWD, path, NULL, 0);
    free(entry);
    free(path);
    return rc;
}

int cache_write(const char *folder, const char *hash, int code_fd, struct error *err)
{
    struct stat info;

    if (fstat(code_fd, &info) || info.st_size > CACHE_CODE_LIMIT_BYTES)
        return error_set(err, ERR_LIMIT, "the code of %s is too large to keep", hash);
    if (state_lock_confirm(NULL, err))
        return err->code;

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

void cache_touch(const char *folder, const char *hash, struct timespec used)
{
    char *path = alloc_format("%s/%s", folder, hash);

    utimensat(AT_FDCWD, path, (struct timespec[]){used, used}, 0);
    free(path);
}

struct listed {
    char hash[DIGEST_TEXT_BYTES];
    struct timespec used;
    uint64_t bytes;
};

static int oldest_first(const void *a, const void *b)
{
    struct timespec first = ((const struct listed *)a)->used;
    struct timespec second = ((const struct listed *)b)->used;

    if (first.tv_sec != second.tv_sec)
        return first.tv_sec < second.tv_sec ? -1 : 1;
    return (int)(first.tv_nsec - second.tv_nsec);
}

/* Other programs name files by a hash too, so this checks the header as well as the name. */
static bool is_ours(DIR *folder, const char *name, const char *suffix, struct stat *info)
{
    char format[sizeof FORMAT];

    if (strspn(name, "0123456789abcdef") != DIGEST_TEXT_BYTES - 1 ||
        strcmp(name + DIGEST_TEXT_BYTES - 1, suffix) != 0 ||
        fstatat(dirfd(folder), name, info, AT_SYMLINK_NOFOLLOW) || !S_ISREG(info->st_mode))
        return false;

    int fd = openat(dirfd(folder), name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (fd < 0)
        return false;

    bool ours = read(fd, format, sizeof format) == sizeof format &&
                memcmp(format, FORMAT, sizeof format) == 0;
    close(fd);
    return ours;
}

void cache_sweep(const char *folder)
{
    DIR *opened = opendir(folder);
    struct stat info;

    if (!opened)
        return;
    for (struct dirent *file; (file = readdir(opened));) {
        if (is_ours(opened, file->d_name, ".new", &info))
            unlinkat(dirfd(opened), file->d_name, 0);
    }
    closedir(opened);
}

/* Lists the finished entries, and no other files. The caller frees the list. */
static struct listed *list_entries(DIR *folder, size_t *count)
{
    struct listed *list = alloc_zeroed(1, sizeof *list);
    struct stat info;

    for (struct dirent *file; (file = readdir(folder));) {
        const char *name = file->d_name;

        if (!is_ours(folder, name, "", &info))
            continue;
        list = alloc_resize(list, *count + 1, sizeof *list);
        list[*count] = (struct listed){.used = info.st_mtim, .bytes = (uint64_t)info.st_size};
        memcpy(list[(*count)++].hash, name, DIGEST_TEXT_BYTES);
    }
    return list;
}

uint64_t cache_trim(const char *folder, uint64_t limit_bytes, unsigned *removed)
{
    struct error ignored;
    DIR *opened = state_lock_confirm(NULL, &ignored) ? NULL : opendir(folder);
    uint64_t total_bytes = 0;
    size_t count = 0;

    *removed = 0;
    if (!opened)
        return 0;

    struct listed *list = list_entries(opened, &count);
    qsort(list, count, sizeof *list, oldest_first);
    for (size_t i = 0; i < count; i++)
        total_bytes += list[i].bytes;
    for (size_t i = 0; i < count && total_bytes > limit_bytes; i++) {
        if (unlinkat(dirfd(opened), list[i].hash, 0) == 0) {
            total_bytes -= list[i].bytes;
            ++*removed;
        }
    }
    free(list);
    closedir(opened);
    return total_bytes;
}
