/* Reporting the leases that ran in a context that has faulted. */
#include "client/lib/lease/ask.h"
#include "client/lib/lease/lessee.h"

/* A query of a context returns at once, so the lock may be held over it. */
static size_t mark_suspects(struct lessee *lessee)
{
    struct lease *lease;
    struct error ignored;
    size_t count = 0;

    TAILQ_FOREACH (lease, &lessee->cache.by_age, age_link) {
        const struct site_kind *kind = lease->site.kind;

        if (lease->result.route != OVD_LEASED || !lease->record->calls || lease->record->fault ||
            kind->enter(&lease->site, &ignored))
            continue;
        lease->record->fault = kind->fault(lease->may_assert);
        kind->leave();
        count += lease->record->fault != 0;
    }
    return count;
}

/* The daemon reads the ledger when a connection ends. */
static int hang_up(struct task *task, struct connection *connection, void *unused)
{
    int rc = ask_enrol(task, connection, unused);

    if (!rc)
        connection_retire(connection);
    return rc;
}

int ovd_report_faults(ovd_client *client, int timeout_ms, size_t *count)
{
    struct task task;
    size_t marked = 0;
    int rc = task_begin(&task, client, timeout_ms);

    if (!rc) {
        pthread_mutex_lock(&client->lock);
        marked = mark_suspects(client->lessee);
        pthread_mutex_unlock(&client->lock);
    }
    if (marked)
        rc = client_perform(&task, hang_up, NULL);
    if (count)
        *count = marked;
    return task_end(&task, rc);
}
