#include "daemon/registry/folder.h"

#include <errno.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"

static int is_wanted(const struct dirent *entry)
{
    static const char *const IGNORED[] = {".*", "*~", "#*#", "*.bak", "*.orig", "*.rej", "*.swp"};

    for (size_t i = 0; i < ARRAY_COUNT(IGNORED); i++) {
        if (fnmatch(IGNORED[i], entry->d_name, 0) == 0)
            return 0;
    }
    return 1;
}

/* Not alphasort: which of two overrides of one name loads must not depend on the locale. */
static int by_name(const struct dirent **a, const struct dirent **b)
{
    return strcmp((*a)->d_name, (*b)->d_name);
}

int folder_open(struct folder *folder, const char *path, struct error *err)
{
    *folder = (struct folder){.path = realpath(path, NULL), .count = -1};
    if (folder->path)
        folder->count = scandir(folder->path, &folder->entries, is_wanted, by_name);
    if (folder->count >= 0)
        return 0;
    if (errno == ENOENT)
        return error_set(err, ERR_NOT_FOUND, "%s: %m", path);
    return error_set(err, ERR_SYSTEM, "%s: %m", path);
}

void folder_close(struct folder *folder)
{
    for (int i = 0; i < folder->count; i++)
        free(folder->entries[i]);
    free(folder->entries);
    free(folder->path);
}
