#include "daemon/children/scratch.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/alloc.h"
#include "base/file.h"
#include "daemon/common/digest.h"

#define PREFIX "ovd-compile-"
#define NAME_BYTES 64

/* The name ends in a checksum of itself, so that nobody else's folder has one like it. */
static char *make_name(uint64_t number, char name[NAME_BYTES])
{
    char checksum[9];
    int length = snprintf(name, NAME_BYTES, PREFIX "%" PRIu64 "-", number);

    digest_texts((const char *[]){name, NULL}, checksum, sizeof checksum);
    memcpy(name + length, checksum, sizeof checksum);
    return name;
}

char *scratch_path(const char *parent, uint64_t number)
{
    char name[NAME_BYTES];

    return alloc_format("%s/%s", parent, make_name(number, name));
}

static bool has_type(int parent, const char *name, const char *within, mode_t type)
{
    char *path = alloc_format("%s%s", name, within);
    struct stat info;
    bool found =
        !fstatat(parent, path, &info, AT_SYMLINK_NOFOLLOW) && (info.st_mode & S_IFMT) == type;

    free(path);
    return found;
}

static bool is_scratch(int parent, const char *name)
{
    char expected[NAME_BYTES];

    if (!has_type(parent, name, "", S_IFDIR))
        return false;
    if (strncmp(name, PREFIX, strlen(PREFIX)) == 0)
        return strcmp(name, make_name(strtoull(name + strlen(PREFIX), NULL, 10), expected)) == 0;
    /* Release 0.1.0 named them by the nanoseconds since boot alone. */
    return strlen(name) >= 10 && !name[strspn(name, "0123456789")] &&
           has_type(parent, name, "/include/ovd_override.h", S_IFREG) &&
           has_type(parent, name, "/source", S_IFDIR);
}

void scratch_sweep(const char *parent)
{
    DIR *folder = opendir(parent);

    if (!folder)
        return;
    for (struct dirent *entry; (entry = readdir(folder));) {
        if (is_scratch(dirfd(folder), entry->d_name)) {
            char *path = alloc_format("%s/%s", parent, entry->d_name);
            file_remove_tree(path);
            free(path);
        }
    }
    closedir(folder);
}
