#include "client/lib/lease/client_leases.h"

#include <stdlib.h>

#include "client/lib/buffer.h"
#include "client/lib/lease/step_history.h"

struct lessee *lessee_create(void)
{
    struct lessee *lessee = calloc(1, sizeof *lessee);

    if (lessee) {
        cache_init(&lessee->cache);
        presence_init(&lessee->presence);
    }
    return lessee;
}

void lessee_destroy(struct lessee *lessee)
{
    if (!lessee)
        return;
    while (lessee->cache.count)
        cache_remove(&lessee->cache, TAILQ_FIRST(&lessee->cache.by_age));
    holdings_clear(&lessee->holdings);
    presence_clear(&lessee->presence);
    fault_log_clear(&lessee->fault_log);
    free(lessee);
}

/* Nothing may be written to a ledger that is still the parent's, so no lease is counted out. */
static void disown(struct lessee *lessee)
{
    while (lessee->cache.count) {
        struct lease *lease = TAILQ_FIRST(&lessee->cache.by_age);

        lease->result.route = OVD_DECLINED;
        cache_remove(&lessee->cache, lease);
    }
    holdings_clear(&lessee->holdings);
    memset(lessee->holdings.kept, 0, sizeof lessee->holdings.kept);
}

void lessee_inherit(struct lessee *lessee)
{
    struct holdings *holdings = &lessee->holdings;
    struct error ignored;

    for (int i = 0; i < LESSEE_SPARE_BUFFERS; i++) {
        buffer_forget(lessee->spares[i]);
        lessee->spares[i] = NULL;
    }
    presence_stop_knocking(&lessee->presence);
    fault_log_inherit();
    if (!holdings->ledger)
        return;
    if (holdings_share(holdings, &ignored)) {
        disown(lessee);
        return;
    }

    /* The parent has gone on meanwhile, so the copy's counts may not be those of this cache. */
    for (size_t i = 0; i < holdings_size(holdings); i++) {
        struct ledger_record *record = &holdings->ledger->records[i];
        memset(&record->calls, 0, sizeof *record - offsetof(struct ledger_record, calls));
    }
    for (struct lease *each = TAILQ_FIRST(&lessee->cache.by_age), *next; each; each = next) {
        next = TAILQ_NEXT(each, age_link);
        holdings_count(each, 1);
        /* Asking again makes the child known to the daemon, if there still is one. */
        each->recheck_ns = 0;
        pins_destroy(each->pins);
        each->pins = NULL;
        if (each->form.context)
            cache_remove(&lessee->cache, each);
    }
}

enum standing lessee_standing(ovd_client *client, const struct lease *lease, uint64_t flags,
                              uint64_t now_ns)
{
    uint64_t generation = presence_generation(&client->lessee->presence, &client->target, now_ns);

    if (!lease || !generation || lease->generation != generation)
        return STANDING_VOID;
    if (flags & OVD_CALL_WAIT && lease->pending)
        return STANDING_DUE;
    if (flags & OVD_CALL_REPEATABLE && !lease->repeatable && *lease->result.reason)
        return STANDING_DUE;
    return now_ns >= lease->recheck_ns ? STANDING_DUE : STANDING_GOOD;
}

int lessee_select(struct task *task, bool (*wanted)(ovd_client *client, const struct lease *lease),
                  struct lease_list *list)
{
    ovd_client *client = task->client;
    struct lease *each;

    *list = (struct lease_list){calloc(CACHE_LIMIT_LEASES, sizeof(struct lease *))};
    if (!list->leases)
        return task_fail(task, ERR_MEMORY, "no memory for a list of leases");
    pthread_mutex_lock(&client->lock);
    TAILQ_FOREACH (each, &client->lessee->cache.by_age, age_link) {
        if (wanted(client, each))
            list->leases[list->count++] = lease_hold(each);
    }
    pthread_mutex_unlock(&client->lock);
    return 0;
}

void lessee_drop_list(struct lease_list *list)
{
    for (size_t i = 0; i < list->count; i++)
        lease_drop(list->leases[i]);
    free(list->leases);
}

int ovd_freeze(ovd_client *client)
{
    struct task task;

    if (!client)
        return task_end(&task, task_fail(&task, ERR_INVALID, "the client is NULL"));
    pthread_mutex_lock(&client->lock);
    holdings_freeze(&client->lessee->holdings);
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
    const struct holdings *holdings = &client->lessee->holdings;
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
