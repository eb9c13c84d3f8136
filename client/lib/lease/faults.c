/*
 * ovd_report_faults: reports the leases that ran in a CUDA context that has faulted. It marks them
 * in the ledger, and then delivers the marks to the daemon or saves them in the fault file.
 */
#include "client/lib/connector.h"
#include "client/lib/lease/ask.h"
#include "client/lib/lease/client_leases.h"

static bool is_suspect(ovd_client *client, const struct lease *lease)
{
    const struct holdings *holdings = &client->leases->holdings;

    return lease->result.route == OVD_LEASED && lease->record->calls &&
           !holdings->reported[holdings_index(holdings, lease->record)];
}

/*
 * Even if the marks can be neither delivered nor saved, the daemon reads them from the ledger when
 * the client's connection ends.
 */
static int mark_suspects(struct api_call *api)
{
    struct lease_list suspects;

    if (client_leases_select(api, is_suspect, &suspects))
        return api->err.code;
    for (size_t i = 0; i < suspects.count; i++) {
        const struct lease *lease = suspects.leases[i];
        uint32_t fault = lease->device.ops->fault(&lease->device, lease->may_assert);

        if (fault)
            lease->record->fault = fault;
    }
    client_leases_drop_list(&suspects);
    return 0;
}

static size_t count_marks(ovd_client *client)
{
    const struct holdings *holdings = &client->leases->holdings;
    size_t count = 0;

    pthread_mutex_lock(&client->lock);
    for (size_t i = 0; i < holdings_size(holdings); i++)
        count += holdings->ledger->records[i].fault != 0;
    pthread_mutex_unlock(&client->lock);
    return count;
}

static void copy_marks(ovd_client *client, ovd_client *reporter)
{
    const struct ledger *from = client->leases->holdings.ledger;
    struct ledger *to = reporter->leases->holdings.ledger;

    pthread_mutex_lock(&client->lock);
    reporter->endpoint = client->endpoint;
    to->count = from->count;
    for (size_t i = 0; i < from->count; i++) {
        to->records[i].fault = from->records[i].fault;
        if (to->records[i].fault)
            memcpy(&to->records[i], &from->records[i], offsetof(struct ledger_record, calls));
    }
    pthread_mutex_unlock(&client->lock);
}

/*
 * A mark left in the ledger would be reported again when the client exits, even if an operator had
 * cleared the report by then.
 */
static void erase_mark(struct holdings *holdings, size_t index)
{
    holdings->ledger->records[index].fault = 0;
    holdings->reported[index] = true;
}

static void erase_marks(ovd_client *client, const struct ledger *delivered)
{
    struct holdings *holdings = &client->leases->holdings;

    pthread_mutex_lock(&client->lock);
    for (size_t i = 0; i < delivered->count; i++) {
        if (delivered->records[i].fault)
            erase_mark(holdings, i);
    }
    pthread_mutex_unlock(&client->lock);
}

/* Saves the marks in the fault file, for the next daemon. False if any could not be written. */
static bool save_marks(ovd_client *client)
{
    struct holdings *holdings = &client->leases->holdings;
    bool saved = true;

    pthread_mutex_lock(&client->lock);
    for (size_t i = 0; saved && i < holdings_size(holdings); i++) {
        if (!holdings->ledger->records[i].fault)
            continue;
        saved = fault_log_save(&client->leases->fault_log, holdings->ledger, i,
                               holdings->ledger->records[i].fault);
        if (saved)
            erase_mark(holdings, i);
    }
    pthread_mutex_unlock(&client->lock);
    return saved;
}

/*
 * The daemon reads a ledger's marks when its connection ends. So copy them to a second client,
 * enrol that, and close it. The client's own connection cannot be used: its daemon may have gone,
 * and other threads' calls may keep it open.
 */
static int deliver(struct api_call *api)
{
    ovd_client *client = api->client, *reporter;
    int rc = ovd_open(NULL, &reporter);

    if (rc)
        return api_call_fail(api, rc, "%s", ovd_last_error());
    pthread_mutex_lock(&reporter->lock);
    rc = holdings_share(&reporter->leases->holdings, &api->err);
    pthread_mutex_unlock(&reporter->lock);
    if (!rc) {
        copy_marks(client, reporter);
        api->client = reporter;
        rc = connector_perform(api, ask_enrol, NULL);
        api->client = client;
    }
    if (!rc)
        erase_marks(client, reporter->leases->holdings.ledger);
    ovd_close(reporter);
    return rc;
}

int ovd_report_faults(ovd_client *client, int timeout_ms, size_t *count)
{
    struct api_call api;
    int rc = api_call_begin(&api, client, timeout_ms);

    if (!rc) {
        watcher_await_withdrawals(api.deadline_ns);
        rc = mark_suspects(&api);
    }

    size_t marks = rc ? 0 : count_marks(client);
    if (marks)
        rc = deliver(&api);
    if (marks && rc && save_marks(client))
        rc = 0;
    if (count)
        *count = marks;
    return api_call_end(&api, rc);
}
