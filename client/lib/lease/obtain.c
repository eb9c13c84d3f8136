#include "client/lib/lease/obtain.h"

#include "client/lib/lease/ask.h"
#include "client/lib/lease/client_leases.h"

/* Remembers the form even so, which lets ovd_await_verdicts ask for it. */
static void store_absence(ovd_client *client, struct lease *lease)
{
    pthread_mutex_lock(&client->lock);
    lease_decline(&lease->result, DECLINED_NO_DAEMON, client->lessee->presence.why);
    cache_insert(&client->lessee->cache, lease);
    pthread_mutex_unlock(&client->lock);
}

/* Swaps *lease, which may be NULL, for a new one. With `keep`, it stays if there is no daemon. */
static int renew(struct task *task, const struct form *form, const struct site_kind *kind,
                 const struct ask_terms *terms, bool keep, struct lease **lease)
{
    struct lease *fresh;
    int rc = lease_create(task, form, kind, &fresh);

    if (rc)
        return rc;
    if (!terms || ask_for(task, fresh, *terms)) {
        if (keep) {
            lease_drop(fresh);
            return 0;
        }
        store_absence(task->client, fresh);
    }
    lease_drop(*lease);
    *lease = fresh;
    return 0;
}

int obtain_lease(struct task *task, const struct ovd_call *call, const struct form *form,
                 const struct site_kind *kind, struct lease **lease, struct ovd_call_result *result)
{
    ovd_client *client = task->client;
    struct ask_terms terms = {call->flags, .call = call};

    pthread_mutex_lock(&client->lock);
    struct lease *held = cache_find(&client->lessee->cache, form);
    enum standing standing = lessee_standing(client, held, call->flags, task->began_ns);
    bool may_ask = standing != STANDING_GOOD &&
                   presence_may_ask(&client->lessee->presence, &client->target, task->began_ns);
    *lease = held ? lease_hold(held) : NULL;
    pthread_mutex_unlock(&client->lock);
    if (standing == STANDING_GOOD)
        return 0;

    bool leased = held && held->result.route == OVD_LEASED;
    bool keep = leased ? standing == STANDING_DUE
                       : held && strcmp(held->result.reason, DECLINED_NO_DAEMON) == 0;
    if (keep && !may_ask)
        return 0;

    /* A capture could not load a better kernel, and would lose this one by asking. */
    terms.capturing = kind->is_capturing(call->stream);
    if (terms.capturing && leased && keep)
        return 0;
    /* Any denial voids every lease, so one that is held is worth a question even in a capture. */
    if (terms.capturing && !leased) {
        lease_drop(held);
        *lease = NULL;
        lease_decline(result, DECLINED_CAPTURING, "the shape had no lease when the capture began");
        return 0;
    }
    return renew(task, form, kind, may_ask ? &terms : NULL, keep && leased, lease);
}

int obtain_reference(struct task *task, const struct form *form, const struct site_kind *kind,
                     struct lease **lease)
{
    ovd_client *client = task->client;

    pthread_mutex_lock(&client->lock);
    struct lease *held = cache_find(&client->lessee->cache, form);
    *lease = held ? lease_hold(held) : NULL;
    pthread_mutex_unlock(&client->lock);
    if (held)
        return 0;

    int rc = lease_create(task, form, kind, lease);
    if (!rc)
        rc = lease_take_reference(*lease, &task->err);
    if (rc)
        return rc;
    pthread_mutex_lock(&client->lock);
    cache_insert(&client->lessee->cache, *lease);
    pthread_mutex_unlock(&client->lock);
    return 0;
}
