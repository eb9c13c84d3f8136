#include "daemon/registry/registry.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/alloc.h"
#include "base/array.h"
#include "base/text.h"
#include "daemon/registry/folder.h"
#include "daemon/registry/manifest.h"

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

/* A misnamed manifest and a closed folder count, so that loading says what is wrong with them. */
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

/* A slip in an edit must neither take an override out of service nor hold up the policy. */
static void note_broken(struct registry *registry, const char *folder, const char *problem)
{
    struct override *last = previous_in(registry, folder);
    const struct override *rival = last ? registry_find(registry, last->name) : NULL;

    if (last && rival == last)
        return;
    if (!last || rival || registry->count == REGISTRY_MAX_OVERRIDES) {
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

    const struct override *rival = registry_find(registry, override->name);
    if (!rival && registry->count < REGISTRY_MAX_OVERRIDES) {
        override->shipped = shipped;
        insert(registry, override);
        return 0;
    }
    if (!rival)
        rc = error_set(err, ERR_LIMIT, "%s: over the limit of %d overrides", folder,
                       REGISTRY_MAX_OVERRIDES);
    else if (strcmp(rival->path, override->path) != 0)
        note_problem(registry, alloc_format("%s: the name '%s' is already taken by %s",
                                            override->path, override->name, rival->path));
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
