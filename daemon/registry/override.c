#include "daemon/registry/override.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/file.h"
#include "base/text.h"
#include "base/units.h"
#include "daemon/registry/folder.h"

static int check_name(const char *path, const char *name, struct error *err)
{
    if (!text_is_clean(name, false) || strpbrk(name, "\"\\"))
        return error_set(err, ERR_INVALID,
                         "%s: a file's name must be printable UTF-8, without '\"' or '\\'", path);
    if (strcmp(name, "ovd_override.h") == 0)
        return error_set(err, ERR_INVALID, "%s: the daemon supplies this header: remove the copy",
                         path);
    return 0;
}

static size_t total_bytes(const struct override *override)
{
    size_t total = 0;

    for (size_t i = 0; i < override->file_count; i++)
        total += override->files[i].size;
    return total;
}

static int add_file(struct override *override, const char *path, const char *name,
                    struct error *err)
{
    struct override_file file;
    char limit[UNITS_TEXT_BYTES];

    if (override->file_count == OVERRIDE_MAX_FILES)
        return error_set(err, ERR_LIMIT, "%s: over the limit of %d files in an override",
                         override->path, OVERRIDE_MAX_FILES);

    int rc = check_name(path, name, err);
    if (!rc)
        rc = file_read(path, OVERRIDE_LIMIT_BYTES, &file.data, &file.size, err);
    if (rc)
        return rc;
    file.name = alloc_string(name);

    size_t at = override->file_count++;
    for (; at > 0 && strcmp(name, override->files[at - 1].name) < 0; at--)
        override->files[at] = override->files[at - 1];
    override->files[at] = file;
    if (total_bytes(override) > OVERRIDE_LIMIT_BYTES)
        return error_set(err, ERR_LIMIT, "%s: its files together are over the limit of %s",
                         override->path, units_format_size(OVERRIDE_LIMIT_BYTES, limit));
    return 0;
}

int override_add_folder(struct override *override, const char *folder, struct error *err)
{
    struct folder listing;
    int rc = folder_open(&listing, folder, err);

    if (!rc && !override->path) {
        override->path = alloc_string(listing.path);
        override->files = alloc_zeroed(OVERRIDE_MAX_FILES, sizeof *override->files);
    }
    for (int i = 0; !rc && i < listing.count; i++) {
        const char *name = listing.entries[i]->d_name;
        char *path = alloc_format("%s/%s", listing.path, name);
        struct stat info;

        if (!override_find_file(override, name) && stat(path, &info) == 0 && S_ISREG(info.st_mode))
            rc = add_file(override, path, name, err);
        free(path);
    }
    folder_close(&listing);
    return rc;
}

struct override_file *override_find_file(const struct override *override, const char *name)
{
    for (size_t i = 0; i < override->file_count; i++) {
        if (strcmp(override->files[i].name, name) == 0)
            return &override->files[i];
    }
    return NULL;
}

/*
 * Each file is written as ".draft" and then renamed, so that it appears whole. file_replace alone
 * would do that by adding a suffix, for which a name of the greatest length has no room.
 */
int override_write(const struct override *override, const char *folder, struct error *err)
{
    char *draft = alloc_format("%s/.draft", folder);
    int rc = 0;

    for (size_t i = 0; !rc && i < override->file_count; i++) {
        const struct override_file *file = &override->files[i];
        char *path = alloc_format("%s/%s", folder, file->name);

        if (access(path, F_OK)) {
            rc = file_replace(draft, file->data, file->size, err);
            if (!rc && rename(draft, path))
                rc = error_set(err, ERR_SYSTEM, "%s: %m", path);
        }
        free(path);
    }
    free(draft);
    return rc;
}

void override_free(struct override *override)
{
    if (!override)
        return;
    for (size_t i = 0; i < override->file_count; i++) {
        free(override->files[i].name);
        free(override->files[i].data);
    }
    free(override->binary);
    free(override->files);
    free(override->description);
    free(override->path);
    free(override->planner);
    free(override->source);
    free(override);
}
