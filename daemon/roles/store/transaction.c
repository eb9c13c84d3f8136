#include "daemon/roles/store/transaction.h"

#include <stdio.h>
#include <string.h>

#include "daemon/roles/store/database_io.h"

/* Address space, not memory or disk. Reserving it all at once means the map never has to grow. */
#define MAP_BYTES ((size_t)16 << 30)

int transaction_begin(struct transaction *transaction, int folder, const char *name, unsigned flags)
{
    char path[96];

    *transaction = (struct transaction){0};
    snprintf(path, sizeof path, "/proc/self/fd/%d/%s", folder, name);
    int rc = mdb_env_create(&transaction->env);
    if (!rc)
        rc = mdb_env_set_mapsize(transaction->env, MAP_BYTES);
    if (!rc)
        rc = mdb_env_open(transaction->env, path, MDB_NOSUBDIR | MDB_NOLOCK | flags, 0600);
    if (!rc)
        rc = mdb_txn_begin(transaction->env, NULL, flags & MDB_RDONLY, &transaction->txn);
    return rc ? rc : mdb_dbi_open(transaction->txn, NULL, 0, &transaction->table);
}

int transaction_commit(struct transaction *transaction)
{
    int rc = mdb_txn_commit(transaction->txn);

    transaction->txn = NULL;
    return rc;
}

void transaction_end(struct transaction *transaction)
{
    if (transaction->txn)
        mdb_txn_abort(transaction->txn);
    if (transaction->env)
        mdb_env_close(transaction->env);
}

MDB_val transaction_text(const char *text)
{
    return (MDB_val){strlen(text), (void *)text};
}

int transaction_get(const struct transaction *transaction, const char *key, MDB_val *value)
{
    MDB_val wanted = transaction_text(key);

    return mdb_get(transaction->txn, transaction->table, &wanted, value);
}

bool transaction_get_summary(const struct transaction *transaction, struct summary *summary)
{
    MDB_val value;

    return transaction_get(transaction, DATABASE_SUMMARY_KEY, &value) == 0 &&
           summary_unpack(value.mv_data, value.mv_size, summary);
}
