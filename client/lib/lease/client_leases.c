#include "client/lib/lease/client_leases.h"

#include <stdlib.h>

#include "client/lib/buffer.h"
#include "client/lib/lease/step_history.h"

struct client_leases *client_leases_create(pthread_mutex_t *lock)
{
    struct client_leases *leases = calloc(1, sizeof *leases);

    if (leases) {
        lru_table_init(&leases->cache);
        daemon_liveness_init(&leases->liveness);
        watcher_init(&leases->watcher, &leases->holdings, &leases->fault_log, lock);
    }
    return leases;
}

void client_leases_destroy(struct client_leases *leases)
{
    if (!leases)
        return;
    while (leases->cache.count)
        cache_remove(&leases->cache, cache_oldest(&leases->cache));
    holdings_clear(&leases->holdings);
    daemon_liveness_clear(&leases->liveness);
    fault_log_clear(&leases->fault_log);
    free(leases);
}

/*
 * For a child that could not copy the ledger. The mapping is still the parent's and must not be
 * written, so each lease is marked as declined to keep cache_remove from counting it out.
 */
static void drop_all_uncounted(struct client_leases *leases)
{
    while (leases->cache.count) {
        struct lease *lease = cache_oldest(&leases->cache);

        lease->result.route = OVD_DECLINED;
        cache_remove(&leases->cache, lease);
    }
    holdings_clear(&leases->holdings);
    memset(leases->holdings.kept, 0, sizeof leases->holdings.kept);
}

void client_leases_inherit(struct client_leases *leases)
{
    struct holdings *holdings = &leases->holdings;
    struct error ignored;

    for (int i = 0; i < ISOLATED_SPARE_BUFFERS; i++) {
        buffer_forget(leases->spares[i]);
        leases->spares[i] = NULL;
    }
    daemon_liveness_close_probe(&leases->liveness);
    fault_log_inherit();
    watcher_inherit(&leases->watcher);
    if (!holdings->ledger)
        return;
    if (holdings_share(holdings, &ignored)) {
        drop_all_uncounted(leases);
        return;
    }

    /* The parent may have changed the ledger between the fork and the copy, so count afresh. */
    for (size_t i = 0; i < holdings_size(holdings); i++) {
        struct ledger_record *record = &holdings->ledger->records[i];
        memset(&record->calls, 0, sizeof *record - offsetof(struct ledger_record, calls));
    }
    for (struct lease *each = cache_oldest(&leases->cache), *next; each; each = next) {
        next = cache_newer(each);
        holdings_count(each, 1);
        /* Asking again makes the child known to the daemon, if there still is one. */
        each->recheck_ns = 0;
        step_history_destroy(each->history);
        each->history = NULL;
        if (each->key.context)
            cache_remove(&leases->cache, each);
    }
}

enum lease_validity client_leases_validity(ovd_client *client, const struct lease *lease,
                                           uint64_t flags, uint64_t now_ns)
{
    uint64_t generation =
        daemon_liveness_generation(&client->leases->liveness, &client->endpoint, now_ns);

    if (!lease || !generation || lease->generation != generation)
        return LEASE_VOID;
    if (flags & OVD_CALL_WAIT && lease->pending)
        return LEASE_RECHECK_DUE;
    if (flags & OVD_CALL_REPEATABLE && !lease->repeatable && *lease->result.reason)
        return LEASE_RECHECK_DUE;
    return now_ns >= lease->recheck_ns ? LEASE_RECHECK_DUE : LEASE_CURRENT;
}

int client_leases_select(struct api_call *api,
                         bool (*wanted)(ovd_client *client, const struct lease *lease),
                         struct lease_list *list)
{
    ovd_client *client = api->client;

    *list = (struct lease_list){calloc(CACHE_LIMIT_LEASES, sizeof(struct lease *))};
    if (!list->leases)
        return api_call_fail(api, ERR_MEMORY, "no memory for a list of leases");
    pthread_mutex_lock(&client->lock);
    for (struct lease *each = cache_oldest(&client->leases->cache); each;
         each = cache_newer(each)) {
        if (wanted(client, each))
            list->leases[list->count++] = lease_hold(each);
    }
    pthread_mutex_unlock(&client->lock);
    return 0;
}

void client_leases_drop_list(struct lease_list *list)
{
    for (size_t i = 0; i < list->count; i++)
        lease_drop(list->leases[i]);
    free(list->leases);
}

int ovd_freeze(ovd_client *client)
{
    struct api_call api;

    if (!client)
        return api_call_end(&api, api_call_fail(&api, ERR_INVALID, "the client is NULL"));
    pthread_mutex_lock(&client->lock);
    holdings_freeze(&client->leases->holdings);
    pthread_mutex_unlock(&client->lock);
    return 0;
}

size_t ovd_list_choices(ovd_client *client, char *text, size_t size)
{
    size_t length = 0;

    if (size)
        *text = '\0';
    if (!client)
        return 0;
    pthread_mutex_lock(&client->lock);
    const struct holdings *holdings = &client->leases->holdings;
    for (size_t i = 0; i < holdings_size(holdings); i++) {
        const struct ledger_record *record = &holdings->ledger->records[i];
        size_t room = length < size ? size - length : 0;

        if (holdings_in_use(record))
            length += (size_t)snprintf(room ? text + length : NULL, room, "%s %s %s\n",
                                       record->override, record->variant, record->shape_class);
    }
    pthread_mutex_unlock(&client->lock);
    return length;
}
