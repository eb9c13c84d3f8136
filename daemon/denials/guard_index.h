/*
 * An in-memory index of the records of guards in one store, denials or proofs. Clients choose what
 * those hold, so each user's are counted, to keep them within a limit.
 */
#pragma once

#include "daemon/store/table.h"
#include "kernels/contract/guard_op.h"

struct guard_entry {
    uid_t user;
    char name[GUARD_NAME_BYTES];
    size_t bytes; /* of a proof, or of a denial's script */
    int64_t created;
    bool is_minor; /* if the user has too many records, it goes before the others */
};

/* Zero-initialise it. */
struct guard_index {
    struct table entries; /* each record holds a guard_entry */
};

struct guard_usage {
    size_t count, bytes;
    char oldest[STORE_ID_BYTES]; /* the id of the record to drop first; empty if there is none */
    char oldest_with_bytes[STORE_ID_BYTES]; /* the same, among those whose `bytes` is not 0 */
};

/* Adds an entry, in place of any with that id. */
void guard_index_put(struct guard_index *index, const char *id, const struct guard_entry *entry);

/* Does nothing if no entry has that id. */
void guard_index_remove(struct guard_index *index, const char *id);

/* Copies the entry at a position, and gives its id. NULL if the position is past the last. */
const char *guard_index_at(const struct guard_index *index, size_t position,
                           struct guard_entry *entry);

struct guard_usage guard_index_usage(const struct guard_index *index, uid_t user);
