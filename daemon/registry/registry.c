#include "daemon/registry/registry.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/alloc.h"
#include "base/array.h"
#include "base/text.h"
#include "daemon/registry/code_hash.h"
#include "daemon/registry/folder.h"
#include "daemon/registry/manifest.h"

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
    code_hash_make(override);
    return 0;
}

int override_load(const char *folder, struct override **override, struct error *err)
{
    struct override *loaded = alloc_zeroed(1, sizeof *loaded);
    int rc = override_add_folder(loaded, folder, err);

    if (!rc)
        rc = manifest_read(loaded, override_add_folder, err);
    if (!rc)
        rc = hash_files(loaded, err);
    if (rc) {
        text_sanitize(err->message, false);
        override_free(loaded);
        return rc;
    }
    *override = loaded;
    return 0;
}

bool registry_has_problem(const struct registry *registry, const char *message)
{
    for (size_t i = 0; i < registry->problem_count; i++) {
        if (strcmp(registry->problems[i], message) == 0)
            return true;
    }
    return false;
}

/* Takes ownership of `message`. */
static void note_problem(struct registry *registry, char *message)
{
    if (registry_has_problem(registry, text_sanitize(message, false))) {
        free(message);
        return;
    }
    registry->problems =
        alloc_resize(registry->problems, registry->problem_count + 1, sizeof(char *));
    registry->problems[registry->problem_count++] = message;
}

/* Also true of a misnamed manifest and an unreadable folder, so that loading reports them. */
static bool looks_like_override(const char *folder)
{
    static const char *const NAMES[] = {MANIFEST_NAME, "override.yml"};
    bool found = false;

    for (size_t i = 0; !found && i < ARRAY_COUNT(NAMES); i++) {
        char *path = alloc_format("%s/%s", folder, NAMES[i]);
        found = lstat(path, &(struct stat){0}) == 0 || errno == EACCES;
        free(path);
    }
    return found;
}

static bool goes_before(const struct override *a, const struct override *b)
{
    return a->priority != b->priority ? a->priority > b->priority : strcmp(a->name, b->name) < 0;
}

static void insert(struct registry *registry, struct override *override)
{
    size_t at = registry->count++;

    registry->overrides =
        alloc_resize(registry->overrides, registry->count, sizeof(struct override *));
    for (; at > 0 && goes_before(override, registry->overrides[at - 1]); at--)
        registry->overrides[at] = registry->overrides[at - 1];
    registry->overrides[at] = override;
}

static struct override *previous_in(const struct registry *registry, const char *folder)
{
    const struct registry *previous = registry->previous;
    char path[PATH_MAX];

    if (!previous || !realpath(folder, path))
        return NULL;
    for (size_t i = 0; i < previous->count; i++) {
        if (strcmp(previous->overrides[i]->path, path) == 0)
            return previous->overrides[i];
    }
    return NULL;
}

/*
 * Notes a folder that failed to load, and keeps the override that it last held, if any. A mistake
 * in an edit must not take an override out of service, or make a policy that names it invalid.
 */
static void note_broken(struct registry *registry, const char *folder, const char *problem)
{
    struct override *last = previous_in(registry, folder);
    const struct override *namesake = last ? registry_find(registry, last->name) : NULL;

    if (last && namesake == last)
        return;
    if (!last || namesake || registry->count == REGISTRY_MAX_OVERRIDES) {
        note_problem(registry, alloc_string(problem));
        return;
    }
    insert(registry, last);
    note_problem(registry, alloc_format("%s (%s stays as it last loaded)", problem, last->name));
    if (!registry->stale)
        registry->stale = registry->problems[registry->problem_count - 1];
}

static int add_override(struct registry *registry, const char *folder, bool shipped,
                        struct error *err)
{
    struct override *override;
    struct error problem;
    int rc = 0;

    if (override_load(folder, &override, &problem)) {
        note_broken(registry, folder, problem.message);
        return 0;
    }

    const struct override *namesake = registry_find(registry, override->name);
    if (!namesake && registry->count < REGISTRY_MAX_OVERRIDES) {
        override->shipped = shipped;
        insert(registry, override);
        return 0;
    }
    if (!namesake)
        rc = error_set(err, ERR_LIMIT, "%s: over the limit of %d overrides", folder,
                       REGISTRY_MAX_OVERRIDES);
    else if (strcmp(namesake->path, override->path) != 0)
        note_problem(registry, alloc_format("%s: the name '%s' is already taken by %s",
                                            override->path, override->name, namesake->path));
    override_free(override);
    return rc;
}

static int add_subfolders(struct registry *registry, const struct folder *folder, bool shipped,
                          struct error *err)
{
    bool found = false;
    int rc = 0;

    for (int i = 0; !rc && i < folder->count; i++) {
        char *path = alloc_format("%s/%s", folder->path, folder->entries[i]->d_name);
        if (looks_like_override(path)) {
            found = true;
            rc = add_override(registry, path, shipped, err);
        }
        free(path);
    }
    if (!found)
        note_problem(registry, alloc_format("%s: no " MANIFEST_NAME
                                            " in this folder or in those directly below it",
                                            folder->path));
    return rc;
}

int registry_add(struct registry *registry, const char *folder, bool shipped, struct error *err)
{
    struct folder listing;
    int rc = folder_open(&listing, folder, err);

    if (!rc && looks_like_override(listing.path))
        rc = add_override(registry, listing.path, shipped, err);
    else if (!rc)
        rc = add_subfolders(registry, &listing, shipped, err);
    folder_close(&listing);
    if (rc)
        text_sanitize(err->message, false);
    return rc;
}

int registry_scan(struct registry *registry, const struct registry_folders *folders, bool required,
                  struct error *err)
{
    for (size_t i = 0; i <= folders->given_count; i++) {
        bool shipped = i == 0;
        int rc = registry_add(registry, shipped ? folders->shipped : folders->given[i - 1], shipped,
                              err);

        if (!rc)
            continue;
        error_format(err, rc, "%s: %s",
                     shipped ? "cannot read the shipped overrides" : "--overrides", err->message);
        if (required || rc == ERR_LIMIT)
            return rc;
        note_problem(registry, alloc_string(err->message));
    }
    return 0;
}

void registry_clear(struct registry *registry)
{
    for (size_t i = 0; !registry->borrows && i < registry->count; i++)
        override_free(registry->overrides[i]);
    for (size_t i = 0; i < registry->problem_count; i++)
        free(registry->problems[i]);
    free(registry->overrides);
    free(registry->problems);
    *registry = (struct registry){0};
}

const struct override *registry_find(const struct registry *registry, const char *name)
{
    for (size_t i = 0; i < registry->count; i++) {
        if (strcmp(registry->overrides[i]->name, name) == 0)
            return registry->overrides[i];
    }
    return NULL;
}
