/* One override: a snapshot of its folder, and the hash of that snapshot. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/alloc.h"
#include "base/file.h"
#include "base/text.h"
#include "base/units.h"
#include "daemon/registry/code_hash.h"
#include "daemon/registry/folder.h"
#include "daemon/registry/manifest.h"

static int check_name(const char *path, const char *name, struct error *err)
{
    char shown[NAME_MAX + 1];

    text_copy(shown, sizeof shown, name);
    if (strcmp(text_sanitize(shown, false), name) != 0 || strpbrk(name, "\"\\"))
        return error_set(err, ERR_INVALID,
                         "%s: a file's name must be printable UTF-8, without '\"' or '\\'", path);
    if (strcmp(name, "ovd_override.h") == 0)
        return error_set(err, ERR_INVALID, "%s: the daemon supplies this header: remove the copy",
                         path);
    return 0;
}

static int add_file(struct override *override, const char *path, const char *name,
                    size_t *total_bytes, struct error *err)
{
    struct override_file *file = &override->files[override->file_count];
    char limit[UNITS_TEXT_BYTES];

    if (override->file_count == OVERRIDE_MAX_FILES)
        return error_set(err, ERR_LIMIT, "%s: over the limit of %d files in an override",
                         override->path, OVERRIDE_MAX_FILES);

    int rc = check_name(path, name, err);
    if (!rc)
        rc = file_read(path, OVERRIDE_LIMIT_BYTES, &file->data, &file->size, err);
    if (rc)
        return rc;
    file->name = alloc_string(name);
    override->file_count++;
    *total_bytes += file->size;
    if (*total_bytes > OVERRIDE_LIMIT_BYTES)
        return error_set(err, ERR_LIMIT, "%s: its files together are over the limit of %s",
                         override->path, units_format_size(OVERRIDE_LIMIT_BYTES, limit));
    return 0;
}

static int snapshot(struct override *override, const struct folder *folder, struct error *err)
{
    size_t total_bytes = 0;
    int rc = 0;

    override->path = alloc_string(folder->path);
    override->files = alloc_zeroed(OVERRIDE_MAX_FILES, sizeof *override->files);
    for (int i = 0; !rc && i < folder->count; i++) {
        const char *name = folder->entries[i]->d_name;
        char *path = alloc_format("%s/%s", folder->path, name);
        struct stat info;

        if (stat(path, &info) == 0 && S_ISREG(info.st_mode))
            rc = add_file(override, path, name, &total_bytes, err);
        free(path);
    }
    return rc;
}

static int hash_files(struct override *override, struct error *err)
{
    struct digest digest;

    if (sodium_init() < 0)
        return error_set(err, ERR_SYSTEM, "libsodium did not start");
    digest_begin(&digest);
    for (size_t i = 0; i < override->file_count; i++) {
        const struct override_file *file = &override->files[i];
        digest_add_text(&digest, file->name);
        digest_add(&digest, file->data, file->size);
    }
    digest_end(&digest, override->hash);
    code_hash_make(override, override->code_hash);
    return 0;
}

int override_load(const char *folder, struct override **override, struct error *err)
{
    struct override *loaded = alloc_zeroed(1, sizeof *loaded);
    struct folder listing;
    int rc = folder_open(&listing, folder, err);

    if (!rc)
        rc = snapshot(loaded, &listing, err);
    if (!rc)
        rc = manifest_read(loaded, err);
    if (!rc)
        rc = hash_files(loaded, err);
    folder_close(&listing);
    if (rc) {
        text_sanitize(err->message, false);
        override_free(loaded);
        return rc;
    }
    *override = loaded;
    return 0;
}

/* By way of a hidden file, as the name may be too long to take a suffix. */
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
