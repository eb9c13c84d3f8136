/*
 * The copy on disk of a store that is held in memory. This loads it, writes changes to it, and
 * rewrites it when it is damaged or missing. The store's child does the LMDB work. Every call
 * blocks, and only one thread at a time may use a disk_copy.
 */
#pragma once

#include "daemon/store/database.h"

struct disk_copy {
    const struct store_kind *kind;
    /* The paths of the state folder, and of this store's folder in it. */
    char *state, *folder;
    uint64_t writer;
    struct summary loaded;       /* what was on disk at start-up */
    struct database_state known; /* as last read or written; `format` is 0 before either */
    bool has_tried_rewrite;
    uint64_t check_due_ns;
    /* Records that another daemon wrote here. Rewrites keep them, and the next start loads them. */
    struct table adopted;
};

void disk_copy_init(struct disk_copy *disk, const char *state, const struct store_kind *kind);
void disk_copy_clear(struct disk_copy *disk);

/* Changes nothing on disk. Fails with a DATABASE_ code, and a message for an operator. */
int disk_copy_load(struct disk_copy *disk, struct table *records, struct error *err);

/* Returns DATABASE_DAMAGED, with a message that gives `why` and says what an operator can do. */
int disk_copy_refuse(const struct disk_copy *disk, const char *why, struct error *err);

#define DISK_COPY_NEEDS_REWRITE 1

/*
 * Writes `changes`, if any, and checks that nobody else has touched the files. With `thorough`,
 * every record is checked too. Returns 0, a negative code, or DISK_COPY_NEEDS_REWRITE, after which
 * the caller should call disk_copy_rewrite.
 */
int disk_copy_update(struct disk_copy *disk, struct record_list changes, bool thorough,
                     struct error *err);

/*
 * Replaces the database with `records`. If the old one was damaged, missing or changed by someone
 * else, `notice` gets a message for the operator. Otherwise it gets "".
 */
int disk_copy_rewrite(struct disk_copy *disk, struct record_list records,
                      char notice[ERROR_MESSAGE_BYTES], struct error *err);
