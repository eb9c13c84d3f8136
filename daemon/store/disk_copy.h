/*
 * The copy on disk of a store that is held in memory: how it is loaded, kept up to date, and
 * written anew when it is found damaged or gone. Every call blocks. One thread at a time.
 */
#pragma once

#include "daemon/store/database.h"

struct replica {
    const struct store_kind *kind;
    char *state, *folder;
    uint64_t writer;
    struct summary loaded;       /* what the disk held at the start */
    struct database_state known; /* as it was last read or written; its format is 0 if it was not */
    bool has_tried_rewrite;
    uint64_t check_due_ns;
    struct table adopted; /* what another daemon stored here: kept on disk, for the next start */
};

void replica_init(struct replica *replica, const char *state, const struct store_kind *kind);
void replica_clear(struct replica *replica);

/* Changes nothing on disk. Fails with the codes of database.h, in words for an operator. */
int replica_load(struct replica *replica, struct table *records, struct error *err);

/* Fails with DATABASE_DAMAGED, in words that give `why` and say what an operator can do. */
int replica_refuse(const struct replica *replica, const char *why, struct error *err);

#define REPLICA_NEEDS_REWRITE 1

/*
 * Writes `changes`, if any, and checks that nobody else has touched the files. With `thorough`
 * every record is checked too. Gives 0, a negative code, or REPLICA_NEEDS_REWRITE.
 */
int replica_update(struct replica *replica, struct record_list changes, bool thorough,
                   struct error *err);

/* `news` gets what an operator should hear of it, or "". */
int replica_rewrite(struct replica *replica, struct record_list records,
                    char news[ERROR_MESSAGE_BYTES], struct error *err);
