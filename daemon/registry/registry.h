/* The overrides that are installed: each one's manifest, and a snapshot of its files. */
#pragma once

#include "daemon/common/digest.h"
#include "kernels/contract/op.h"

#define OVERRIDE_NAME_BYTES 64
#define OVERRIDE_MAX_FILES 64
#define OVERRIDE_LIMIT_BYTES (2 << 20)
#define REGISTRY_MAX_OVERRIDES 256

struct override_file {
    char *name; /* within the folder: no slash */
    char *data; /* with a NUL after the last byte */
    size_t size;
};

struct override {
    char name[OVERRIDE_NAME_BYTES];
    const struct op *op;
    enum backend backend;
    int priority; /* higher goes first */
    char *description;
    char *path;    /* absolute */
    char *planner; /* these two name entries of `files` */
    char *source;
    struct binary *binary; /* what `source` holds, if it is prebuilt; else NULL */
    /* Compiles use this snapshot, so what is built is always what was hashed. Sorted by name. */
    struct override_file *files;
    size_t file_count;
    char hash[DIGEST_TEXT_BYTES];      /* hex, over the files' names and contents */
    char code_hash[DIGEST_TEXT_BYTES]; /* see code_hash.h */
    bool shipped;
    bool nondeterministic; /* by its own account */
};

struct registry {
    struct override **overrides; /* by priority, then by name */
    size_t count;
    char **problems; /* one message for each folder that was skipped */
    size_t problem_count;
    bool borrows; /* the overrides have another owner */
    /* If set for a scan, an override that no longer loads is borrowed from it. */
    const struct registry *previous;
    const char *stale; /* the first of `problems` that is about such an override, or NULL */
};

/* Where a daemon's overrides lie. */
struct registry_folders {
    const char *shipped;
    char *const *given; /* by --overrides */
    size_t given_count;
};

/* Loads the override in one folder. Manifest errors read "file:line:column: message". */
int override_load(const char *folder, struct override **override, struct error *err);
void override_free(struct override *override);

/* Writes those of its files that an existing folder lacks. Each appears whole. Blocks. */
int override_write(const struct override *override, const char *folder, struct error *err);

/*
 * Adds the override in `folder`, or those in its subfolders. A broken override, or a second one of
 * some name, is skipped and noted in `problems`; the same folder twice is not a problem. Fails
 * only if `folder` cannot be read or the registry is full. A registry starts as zeros.
 */
int registry_add(struct registry *registry, const char *folder, bool shipped, struct error *err);

/* Adds from every folder. Unless they are `required`, one that cannot be read is only a problem. */
int registry_scan(struct registry *registry, const struct registry_folders *folders, bool required,
                  struct error *err);
void registry_clear(struct registry *registry);

bool registry_has_problem(const struct registry *registry, const char *message);

/* NULL if there is none of that name. */
const struct override *registry_find(const struct registry *registry, const char *name);
