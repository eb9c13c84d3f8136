#include "client/lib/lease/obtain.h"

#include <stdlib.h>

#include "base/clock.h"
#include "client/lib/lease/ask.h"
#include "client/lib/lease/lessee.h"

enum standing { STANDING_VOID, STANDING_DUE, STANDING_GOOD };

static bool has_reason(const struct lease *lease, const char *reason)
{
    return strcmp(lease->result.reason, reason) == 0;
}

static enum standing standing_of(ovd_client *client, const struct lease *lease, bool wait,
                                 uint64_t now_ns)
{
    uint64_t generation = presence_generation(&client->lessee->presence, &client->target, now_ns);

    if (!lease || !generation || lease->generation != generation)
        return STANDING_VOID;
    if (now_ns >= lease->recheck_ns || (wait && has_reason(lease, "pending")))
        return STANDING_DUE;
    return STANDING_GOOD;
}

/* Remembers the form even so, which lets ovd_await_verdicts ask for it. */
static void store_absence(ovd_client *client, struct lease *lease)
{
    pthread_mutex_lock(&client->lock);
    lease_decline(&lease->result, DECLINED_NO_DAEMON, client->lessee->presence.why);
    cache_insert(&client->lessee->cache, lease);
    pthread_mutex_unlock(&client->lock);
}

/* Swaps *lease, which may be NULL, for a new one. `keep` says that it still serves without a
 * daemon. */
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
    struct ask_terms terms = {.wait = call->flags & OVD_CALL_WAIT};

    pthread_mutex_lock(&client->lock);
    struct lease *held = cache_find(&client->lessee->cache, form);
    enum standing standing = standing_of(client, held, terms.wait, task->began_ns);
    bool may_ask = standing != STANDING_GOOD &&
                   presence_may_ask(&client->lessee->presence, &client->target, task->began_ns);
    *lease = held ? lease_hold(held) : NULL;
    pthread_mutex_unlock(&client->lock);
    if (standing == STANDING_GOOD)
        return 0;

    bool leased = held && held->result.route == OVD_LEASED;
    bool keep = leased ? standing == STANDING_DUE : held && has_reason(held, DECLINED_NO_DAEMON);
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

int obtain_reference(struct task *task, struct form *form, const struct site_kind *kind,
                     struct lease **lease)
{
    ovd_client *client = task->client;

    form->reference = true;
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

/* ---- Waiting for verdicts ---- */

static size_t hold_unsettled(ovd_client *client, struct lease **leases)
{
    uint64_t now_ns = clock_now_ns();
    struct lease *each;
    size_t count = 0;

    pthread_mutex_lock(&client->lock);
    client->lessee->presence.next_try_ns = 0;
    TAILQ_FOREACH (each, &client->lessee->cache.by_age, age_link) {
        if (!each->form.reference && standing_of(client, each, true, now_ns) != STANDING_GOOD)
            leases[count++] = lease_hold(each);
    }
    pthread_mutex_unlock(&client->lock);
    return count;
}

static int ask_again(struct task *task, const struct lease *old, bool wait, bool *pending)
{
    ovd_client *client = task->client;
    const struct site_kind *kind = old->site.kind;
    struct lease *fresh = NULL;

    if (clock_ms_until(task->deadline_ns) <= (wait ? ASK_LEAST_WAIT_MS : 0)) {
        *pending = true;
        return 0;
    }
    if (kind->enter(&old->site, &task->err))
        return task->err.code;

    int rc = lease_create(task, &old->form, kind, &fresh);
    if (!rc) {
        pthread_mutex_lock(&client->lock);
        bool may_ask = presence_may_ask(&client->lessee->presence, &client->target, clock_now_ns());
        if (!may_ask)
            error_format(&task->err, ERR_NO_DAEMON, "%s", client->lessee->presence.why);
        pthread_mutex_unlock(&client->lock);
        if (!may_ask || ask_for(task, fresh, (struct ask_terms){.wait = wait}))
            rc = ERR_NO_DAEMON;
        *pending = !rc && has_reason(fresh, "pending");
    }
    kind->leave();
    lease_drop(fresh);
    return rc;
}

/* The first round sets every compile going, so that they run side by side. */
static int await_all(struct task *task, struct lease **leases, size_t count, size_t *unsettled)
{
    int rc = 0;

    *unsettled = count;
    for (int round = 0; round < 2; round++) {
        for (size_t i = 0; !rc && i < count; i++) {
            bool pending = true;

            if (leases[i])
                rc = ask_again(task, leases[i], round == 1, &pending);
            if (!pending) {
                lease_drop(leases[i]);
                leases[i] = NULL;
                --*unsettled;
            }
        }
    }
    return rc;
}

int ovd_await_verdicts(ovd_client *client, int timeout_ms)
{
    struct task task;
    size_t unsettled;

    if (task_begin(&task, client, timeout_ms))
        return task_end(&task, ERR_INVALID);

    struct lease **leases = calloc(CACHE_LIMIT_LEASES, sizeof(struct lease *));
    if (!leases)
        return task_end(&task, task_fail(&task, ERR_MEMORY, "no memory for a list of leases"));

    size_t count = hold_unsettled(client, leases);
    int rc = await_all(&task, leases, count, &unsettled);
    if (!rc && unsettled)
        rc = task_fail(&task, ERR_TIMEOUT, "%zu shapes have no verdict yet", unsettled);
    for (size_t i = 0; i < count; i++)
        lease_drop(leases[i]);
    free(leases);
    return task_end(&task, rc);
}
