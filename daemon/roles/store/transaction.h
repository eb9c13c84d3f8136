/* One LMDB transaction, which opens and closes its own file. Errors are LMDB's codes. */
#pragma once

#include <lmdb.h>
#include <stdbool.h>

#include "daemon/roles/store/summary.h"

struct transaction {
    MDB_env *env;
    MDB_txn *txn;
    MDB_dbi table;
};

/*
 * `flags` are those of mdb_env_open. LMDB's own locking is off, since its lock file could be
 * damaged too: the caller has locked the folder. Call transaction_end whatever the result.
 */
int transaction_begin(struct transaction *transaction, int folder, const char *name,
                      unsigned flags);
int transaction_commit(struct transaction *transaction);
void transaction_end(struct transaction *transaction);

MDB_val transaction_text(const char *text);
int transaction_get(const struct transaction *transaction, const char *key, MDB_val *value);

/* Returns false if the summary is missing or damaged. */
bool transaction_get_summary(const struct transaction *transaction, struct summary *summary);
