#include "client/lib/lease/sampling.h"

#include <string.h>

#include "base/clock.h"
#include "client/lib/lease/client_leases.h"

void sampling_offer(struct api_call *api, const struct lease *lease, const struct ovd_call *call,
                    uint64_t number)
{
    struct holdings *holdings = &api->client->leases->holdings;
    size_t index = holdings_index(holdings, lease->record);

    /* A record's count starts again when another class takes it over, and after a fork. */
    if (number && number < atomic_load_explicit(&holdings->next_offer[index], memory_order_relaxed))
        return;
    if (lease->key.context && lease->device.ops->is_capturing(call->stream))
        return;

    uint64_t offered = atomic_exchange(&holdings->offered[index], number + 1);
    uint32_t calls = number > offered ? (uint32_t)(number - offered) + 1 : 1;

    holdings->next_offer[index] =
        number + 1 + call->sample(call->context, lease->record->class_id, calls);
    /* The watcher takes this for the time of the launch. */
    api->began_ns = clock_now_ns();
}

/* Without a fault file the ledger has to do, though the daemon reads it only when the client ends.
 */
static bool write_mismatch(struct client_leases *leases, const char *class_id)
{
    struct ledger *ledger = leases->holdings.ledger;

    for (size_t i = 0; i < holdings_size(&leases->holdings); i++) {
        if (strcmp(ledger->records[i].class_id, class_id) != 0)
            continue;
        if (!fault_is_final(fault_log_read(&leases->fault_log, i)) &&
            !fault_log_save(&leases->fault_log, ledger, i, FAULT_MISMATCH) &&
            !fault_is_final(ledger->records[i].fault))
            ledger->records[i].fault = FAULT_MISMATCH;
        return true;
    }
    return false;
}

int ovd_report_mismatch(ovd_client *client, const char *class_id)
{
    struct api_call api;
    int rc = api_call_begin(&api, client, 1);

    if (!rc && !class_id)
        rc = api_call_fail(&api, ERR_INVALID, "class_id is NULL");
    if (rc)
        return api_call_end(&api, rc);
    pthread_mutex_lock(&client->lock);
    bool is_known = write_mismatch(client->leases, class_id);
    pthread_mutex_unlock(&client->lock);
    if (!is_known)
        rc = api_call_fail(&api, ERR_NOT_FOUND, "the client knows no class '%.40s'", class_id);
    return api_call_end(&api, rc);
}
