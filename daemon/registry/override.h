/* One override in memory: a snapshot of its files, and what its manifest says. */
#pragma once

#include "daemon/common/digest.h"
#include "kernels/contract/op.h"

#define OVERRIDE_NAME_BYTES 64
#define OVERRIDE_MAX_FILES 64
#define OVERRIDE_LIMIT_BYTES (2 << 20)

struct override_file {
    char *name; /* has no slash: a snapshot is flat */
    char *data; /* with a NUL after the last byte */
    size_t size;
};

struct override {
    char name[OVERRIDE_NAME_BYTES];
    const struct op *op;
    enum backend backend;
    int priority; /* higher goes first */
    char *description;
    char *path;             /* the folder with the manifest: absolute, with no symbolic link */
    char *planner, *source; /* each is the name of one of `files` */
    struct binary *binary;  /* the images in `source`, if it is prebuilt; else NULL */
    /*
     * The snapshot: the files of the override's folder and of those that it includes, sorted by
     * name. Compiles and copies use it and never the folders, so they match `hash`.
     */
    struct override_file *files;
    size_t file_count;
    char hash[DIGEST_TEXT_BYTES];      /* hex, over the files' names and contents */
    char code_hash[DIGEST_TEXT_BYTES]; /* see code_hash.h */
    /* The kernel may include a header that is neither one of `files` nor ovd_override.h. */
    bool uses_system_headers;
    bool shipped;
    bool nondeterministic; /* the manifest says that results may vary from run to run */
};

/*
 * Reads a folder's regular files into the snapshot, except for names that it already has. The
 * first folder becomes the override's `path`. An override starts as zeros. Blocks.
 */
int override_add_folder(struct override *override, const char *folder, struct error *err);

/* NULL if the snapshot has no file of that name. */
struct override_file *override_find_file(const struct override *override, const char *name);

/* Writes the snapshot to an existing folder, skipping files that are already there. Blocks. */
int override_write(const struct override *override, const char *folder, struct error *err);

void override_free(struct override *override);
