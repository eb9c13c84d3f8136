/* Finds the installed overrides in their folders, loads them, and notes those that are broken. */
#pragma once

#include "daemon/registry/override.h"

#define REGISTRY_MAX_OVERRIDES 256

struct registry {
    struct override **overrides; /* by priority, then by name */
    size_t count;
    char **problems; /* one message for each folder that was skipped */
    size_t problem_count;
    bool borrows; /* `struct versions` owns the overrides, so registry_clear leaves them */
    /* Set during a reload. If an override fails to load, its version in `previous` is kept. */
    const struct registry *previous;
    const char *stale; /* the first of `problems` about an override that was kept so, or NULL */
};

/* The folders in which a daemon looks for overrides. */
struct registry_folders {
    const char *shipped;
    char *const *given; /* by --overrides */
    size_t given_count;
};

/* Loads the override in one folder. Manifest errors read "file:line:column: message". Blocks. */
int override_load(const char *folder, struct override **override, struct error *err);

/*
 * Adds the override in `folder`, or those in its subfolders. A broken override, or a second one of
 * some name, is skipped and noted in `problems`; the same folder twice is not a problem. Fails
 * only if `folder` cannot be read or the registry is full. A registry starts as zeros.
 */
int registry_add(struct registry *registry, const char *folder, bool shipped, struct error *err);

/* registry_add for each folder. An unreadable one fails if `required`, and else is a problem. */
int registry_scan(struct registry *registry, const struct registry_folders *folders, bool required,
                  struct error *err);
void registry_clear(struct registry *registry);

bool registry_has_problem(const struct registry *registry, const char *message);

/* NULL if there is none of that name. */
const struct override *registry_find(const struct registry *registry, const char *name);
