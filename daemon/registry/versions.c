#include "daemon/registry/versions.h"

#include <stdlib.h>

#include "base/alloc.h"
#include "base/log.h"
#include "base/text.h"
#include "daemon/common/event.h"

static struct override *intern(struct versions *versions, struct override *override)
{
    for (size_t i = 0; i < versions->count; i++) {
        struct override *seen = versions->all[i];

        if (strcmp(seen->hash, override->hash) == 0 && strcmp(seen->path, override->path) == 0 &&
            seen->shipped == override->shipped) {
            if (override != seen)
                override_free(override);
            return seen;
        }
    }
    versions->all = alloc_resize(versions->all, versions->count + 1, sizeof(struct override *));
    return versions->all[versions->count++] = override;
}

void versions_take(struct versions *versions, struct registry *registry)
{
    for (size_t i = 0; i < registry->count; i++)
        registry->overrides[i] = intern(versions, registry->overrides[i]);
    registry->borrows = true;
    registry->previous = NULL;
}

void versions_clear(struct versions *versions)
{
    for (size_t i = 0; i < versions->count; i++)
        override_free(versions->all[i]);
    free(versions->all);
    *versions = (struct versions){0};
}

bool versions_differ(const struct registry *old, const struct registry *new)
{
    bool differ = old->count != new->count || old->problem_count != new->problem_count;

    for (size_t i = 0; !differ && i < new->count; i++)
        differ = old->overrides[i] != new->overrides[i];
    for (size_t i = 0; !differ && i < new->problem_count; i++)
        differ = !registry_has_problem(old, new->problems[i]);
    return differ;
}

static void log_change(const struct override *override, const char *change)
{
    char path[PATH_MAX];

    log_event("info", EVENT_OVERRIDE, override->name, "override %s %s: %s", override->name, change,
              text_copy_clean(path, sizeof path, override->path));
}

void versions_log_changes(const struct registry *old, const struct registry *new)
{
    for (size_t i = 0; i < new->problem_count; i++) {
        if (!registry_has_problem(old, new->problems[i]))
            log_warn("%s", new->problems[i]);
    }
    for (size_t i = 0; i < old->count; i++) {
        if (!registry_find(new, old->overrides[i]->name))
            log_change(old->overrides[i], "removed");
    }
    for (size_t i = 0; i < new->count; i++) {
        const struct override *before = registry_find(old, new->overrides[i]->name);

        if (before != new->overrides[i])
            log_change(new->overrides[i], before ? "changed" : "added");
    }
}
