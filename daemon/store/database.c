#include "daemon/store/database.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"

bool database_is_id(const char *text)
{
    return strspn(text, "0123456789abcdef") == STORE_ID_DIGITS && !text[STORE_ID_DIGITS];
}

static uint64_t nanoseconds(struct timespec time)
{
    return (uint64_t)time.tv_sec * 1000 * NS_PER_MS + (uint64_t)time.tv_nsec;
}

/* All zeros for a file that is not there. */
static struct file_stamp stamp_file(int parent, const char *folder, const char *name)
{
    char path[PATH_MAX];
    struct stat info;

    snprintf(path, sizeof path, "%s/%s", folder, name);
    if (fstatat(parent, path, &info, 0))
        return (struct file_stamp){0};
    return (struct file_stamp){info.st_dev, info.st_ino, (uint64_t)info.st_size,
                               nanoseconds(info.st_mtim), nanoseconds(info.st_ctim)};
}

struct database_stamp database_stamp(int parent, const char *folder)
{
    return (struct database_stamp){stamp_file(parent, folder, DATABASE_FILE),
                                   stamp_file(parent, folder, DATABASE_WITNESS_FILE)};
}

bool database_same_summary(const struct summary *a, const struct summary *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}
