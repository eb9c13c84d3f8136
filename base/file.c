#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <limits.h>
#include <linux/magic.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/units.h"

static int failure(const char *path, struct error *err)
{
    int code = errno == ENOENT ? ERR_NOT_FOUND : ERR_SYSTEM;

    return error_set(err, code, "%s: %m", path);
}

static int read_open_file(int fd, const char *path, size_t limit, char **data, size_t *size,
                          struct error *err)
{
    char text[UNITS_TEXT_BYTES];
    struct stat info;

    if (fstat(fd, &info))
        return failure(path, err);
    if (!S_ISREG(info.st_mode))
        return error_set(err, ERR_INVALID, "%s: not a regular file", path);
    if ((size_t)info.st_size > limit)
        return error_set(err, ERR_LIMIT, "%s: %lld bytes is over the limit of %s", path,
                         (long long)info.st_size, units_format_size(limit, text));

    char *bytes = alloc_zeroed((size_t)info.st_size + 1, 1);
    ssize_t got = read(fd, bytes, (size_t)info.st_size);
    if (got < 0) {
        free(bytes);
        return failure(path, err);
    }
    *data = bytes;
    *size = (size_t)got;
    return 0;
}

int file_read(const char *path, size_t limit, char **data, size_t *size, struct error *err)
{
    /* O_NONBLOCK: opening a FIFO must not wait for a writer. */
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);

    if (fd < 0)
        return failure(path, err);
    int rc = read_open_file(fd, path, limit, data, size, err);
    close(fd);
    return rc;
}

int file_write_all(int fd, const void *data, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t wrote = write(fd, (const char *)data + done, size - done);
        if (wrote < 0 && errno != EINTR)
            return -1;
        done += wrote > 0 ? (size_t)wrote : 0;
    }
    return 0;
}

int file_replace(const char *path, const void *data, size_t size, struct error *err)
{
    char *temporary = alloc_format("%s.new", path);
    int fd = open(temporary, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, 0644);
    int rc = 0;

    if (fd < 0 || file_write_all(fd, data, size) || rename(temporary, path)) {
        rc = failure(path, err);
        unlink(temporary);
    }
    if (fd >= 0)
        close(fd);
    free(temporary);
    return rc;
}

int file_from_memory(const void *data, size_t size, struct error *err)
{
    int fd = memfd_create("ovd-code", MFD_CLOEXEC | MFD_ALLOW_SEALING);

    if (fd < 0)
        return failure("memfd", err);
    if (file_write_all(fd, data, size) ||
        fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE)) {
        int rc = failure("memfd", err);
        close(fd);
        return rc;
    }
    return fd;
}

int file_of_zeros(uint64_t size, struct error *err)
{
    int fd = memfd_create("ovd-buffer", MFD_CLOEXEC | MFD_ALLOW_SEALING);

    if (fd >= 0 && !ftruncate(fd, (off_t)size) &&
        !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL))
        return fd;
    error_format(err, ERR_SYSTEM, "cannot make a buffer: %m");
    if (fd >= 0)
        close(fd);
    return ERR_SYSTEM;
}

int file_check_memfd(int fd, uint64_t *size, struct error *err)
{
    int seals = fcntl(fd, F_GET_SEALS);
    struct statfs system;
    struct stat info;

    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstatfs(fd, &system) ||
        system.f_type != TMPFS_MAGIC || fstat(fd, &info))
        return error_set(err, ERR_INVALID,
                         "the descriptor is not a memfd sealed with F_SEAL_SHRINK");
    *size = (uint64_t)info.st_size;
    return 0;
}

bool file_is_at(const char *path, const struct stat *file)
{
    struct stat named;

    return !lstat(path, &named) && named.st_dev == file->st_dev && named.st_ino == file->st_ino;
}

bool file_is_open_at(const char *path, int fd)
{
    struct stat held;

    return !fstat(fd, &held) && file_is_at(path, &held);
}

int file_make_folders(const char *path, unsigned mode, struct error *err)
{
    char *prefix = alloc_string(path);
    struct stat info;

    for (char *at = prefix; *at; at++) {
        if (*at == '/' && at != prefix && at[strspn(at, "/")]) {
            *at = '\0';
            mkdir(prefix, 0755);
            *at = '/';
        }
    }
    free(prefix);
    if ((mkdir(path, mode) && errno != EEXIST) || stat(path, &info))
        return failure(path, err);
    return S_ISDIR(info.st_mode) ? 0 : error_set(err, ERR_INVALID, "%s: not a folder", path);
}

static int remove_entry(const char *path, const struct stat *info, int type, struct FTW *walk)
{
    (void)info, (void)type, (void)walk;
    remove(path);
    return 0;
}

void file_remove_tree(const char *path)
{
    nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

char *file_beside_program(const char *relative)
{
    char program[PATH_MAX];
    ssize_t length = readlink("/proc/self/exe", program, sizeof program - 1);

    program[length > 0 ? length : 0] = '\0';
    return alloc_format("%s/%s", dirname(program), relative);
}

char *file_of_user(const char *variable, const char *fallback, const char *rest)
{
    const char *base = getenv(variable), *home = getenv("HOME");

    if (base && *base == '/')
        return alloc_format("%s/%s", base, rest);

    const struct passwd *user = home ? NULL : getpwuid(geteuid());
    return home || user ? alloc_format("%s/%s/%s", home ? home : user->pw_dir, fallback, rest)
                        : NULL;
}

char *file_of_user_state(void)
{
    return file_of_user("XDG_STATE_HOME", ".local/state", "ovd");
}
