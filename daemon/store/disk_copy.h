/*
 * The copy on disk of a store that is held in memory: how it is loaded, kept up to date, and
 * written anew when it is found damaged or gone. Every call blocks. One thread at a time.
 */
#pragma once

#include "daemon/store/database.h"

struct disk_copy {
    const struct store_kind *kind;
    char *state, *folder;
    uint64_t writer;
    struct summary loaded;       /* what the disk held at the start */
    struct database_state known; /* as it was last read or written; its format is 0 if it was not */
    bool has_tried_rewrite;
    uint64_t check_due_ns;
    struct table adopted; /* what another daemon stored here: kept on disk, for the next start */
};

void disk_copy_init(struct disk_copy *disk, const char *state, const struct store_kind *kind);
void disk_copy_clear(struct disk_copy *disk);

/* Changes nothing on disk. Fails with the codes of database.h, in words for an operator. */
int disk_copy_load(struct disk_copy *disk, struct table *records, struct error *err);

/* Fails with DATABASE_DAMAGED, in words that give `why` and say what an operator can do. */
int disk_copy_refuse(const struct disk_copy *disk, const char *why, struct error *err);

#define DISK_COPY_NEEDS_REWRITE 1

/*
 * Writes `changes`, if any, and checks that nobody else has touched the files. With `thorough`
 * every record is checked too. Gives 0, a negative code, or DISK_COPY_NEEDS_REWRITE.
 */
int disk_copy_update(struct disk_copy *disk, struct record_list changes, bool thorough,
                     struct error *err);

/* `news` gets what an operator should hear of it, or "". */
int disk_copy_rewrite(struct disk_copy *disk, struct record_list records,
                      char notice[ERROR_MESSAGE_BYTES], struct error *err);
