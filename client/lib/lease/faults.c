/* Reporting the leases that ran in a context that has faulted. */
#include "client/lib/lease/ask.h"
#include "client/lib/lease/client_leases.h"

static bool is_suspect(ovd_client *client, const struct lease *lease)
{
    const struct holdings *holdings = &client->lessee->holdings;

    return lease->result.route == OVD_LEASED && lease->record->calls &&
           !holdings->reported[lease->record - holdings->ledger->records];
}

/* If all else fails, the daemon finds the marks when the client's connection ends. */
static int mark_suspects(struct task *task)
{
    struct lease_list suspects;

    if (lessee_select(task, is_suspect, &suspects))
        return task->err.code;
    for (size_t i = 0; i < suspects.count; i++) {
        const struct lease *lease = suspects.leases[i];
        uint32_t fault = lease->site.kind->fault(&lease->site, lease->may_assert);

        if (fault)
            lease->record->fault = fault;
    }
    lessee_drop_list(&suspects);
    return 0;
}

static size_t count_marks(ovd_client *client)
{
    const struct holdings *holdings = &client->lessee->holdings;
    size_t count = 0;

    pthread_mutex_lock(&client->lock);
    for (size_t i = 0; i < holdings_size(holdings); i++)
        count += holdings->ledger->records[i].fault != 0;
    pthread_mutex_unlock(&client->lock);
    return count;
}

static void copy_marks(ovd_client *client, ovd_client *courier)
{
    const struct ledger *from = client->lessee->holdings.ledger;
    struct ledger *to = courier->lessee->holdings.ledger;

    pthread_mutex_lock(&client->lock);
    courier->target = client->target;
    to->count = from->count;
    for (size_t i = 0; i < from->count; i++) {
        to->records[i].fault = from->records[i].fault;
        if (to->records[i].fault)
            memcpy(&to->records[i], &from->records[i], offsetof(struct ledger_record, calls));
    }
    pthread_mutex_unlock(&client->lock);
}

/* Or the client's own end would make again a report that an operator has cleared. */
static void erase_mark(struct holdings *holdings, size_t index)
{
    holdings->ledger->records[index].fault = 0;
    holdings->reported[index] = true;
}

static void erase_marks(ovd_client *client, const struct ledger *delivered)
{
    struct holdings *holdings = &client->lessee->holdings;

    pthread_mutex_lock(&client->lock);
    for (size_t i = 0; i < delivered->count; i++) {
        if (delivered->records[i].fault)
            erase_mark(holdings, i);
    }
    pthread_mutex_unlock(&client->lock);
}

/* Leaves them in the fault file, for the next daemon. False if any could not be written. */
static bool save_marks(ovd_client *client)
{
    struct holdings *holdings = &client->lessee->holdings;
    bool saved = true;

    pthread_mutex_lock(&client->lock);
    for (size_t i = 0; saved && i < holdings_size(holdings); i++) {
        if (!holdings->ledger->records[i].fault)
            continue;
        saved = fault_log_save(&client->lessee->fault_log, holdings->ledger, i);
        if (saved)
            erase_mark(holdings, i);
    }
    pthread_mutex_unlock(&client->lock);
    return saved;
}

/*
 * The daemon reads a ledger when its connection ends. The client's own connection will not do: it
 * may be to a daemon that has since gone, and other threads' calls may keep it open.
 */
static int deliver(struct task *task)
{
    ovd_client *client = task->client, *courier;
    int rc = ovd_open(NULL, &courier);

    if (rc)
        return task_fail(task, rc, "%s", ovd_last_error());
    pthread_mutex_lock(&courier->lock);
    rc = holdings_share(&courier->lessee->holdings, &task->err);
    pthread_mutex_unlock(&courier->lock);
    if (!rc) {
        copy_marks(client, courier);
        task->client = courier;
        rc = client_perform(task, ask_enrol, NULL);
        task->client = client;
    }
    if (!rc)
        erase_marks(client, courier->lessee->holdings.ledger);
    ovd_close(courier);
    return rc;
}

int ovd_report_faults(ovd_client *client, int timeout_ms, size_t *count)
{
    struct task task;
    int rc = task_begin(&task, client, timeout_ms);

    if (!rc)
        rc = mark_suspects(&task);

    size_t marks = rc ? 0 : count_marks(client);
    if (marks)
        rc = deliver(&task);
    if (marks && rc && save_marks(client))
        rc = 0;
    if (count)
        *count = marks;
    return task_end(&task, rc);
}
