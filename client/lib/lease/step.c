#include "client/lib/lease/step.h"

#include "client/lib/lease/ask.h"
#include "client/lib/lease/client_leases.h"
#include "client/lib/lease/obtain.h"
#include "client/lib/lease/step_history.h"

/* With the lock held. */
static struct lease *take(const struct pin *pin, uint64_t step, struct ovd_call_result *result)
{
    if (step <= pin->changed_until)
        result->flags |= OVD_RESULT_CHANGED;
    return lease_hold(pin->lease);
}

/* A tensor that was offloaded meanwhile may come back with other strides. With the lock held. */
static struct pin *find_declined_in_any_layout(struct cache *cache, const struct form *form,
                                               uint64_t step)
{
    struct lease *each;

    TAILQ_FOREACH (each, &cache->by_age, age_link) {
        struct pin *pin = pins_find(each->pins, step);

        if (pin && pin->lease->result.route == OVD_DECLINED &&
            form_equal_but_for_layout(form, &each->form))
            return pin;
    }
    return NULL;
}

/* The step's lease, or NULL. Unless *is_current, it may have been denied since. */
static struct lease *find(struct task *task, const struct ovd_call *call, const struct form *form,
                          bool *is_current, struct ovd_call_result *result)
{
    ovd_client *client = task->client;
    struct lease *lease = NULL;

    pthread_mutex_lock(&client->lock);
    struct lease *cached = cache_find(&client->lessee->cache, form);
    struct pin *pin = cached ? pins_find(cached->pins, call->step) : NULL;
    if (pin && (lessee_standing(client, cached, 0, task->began_ns) != STANDING_GOOD ||
                !lease_has_same_kernel(cached, pin->lease)))
        result->flags |= OVD_RESULT_OUTDATED;
    if (!pin && call->flags & OVD_CALL_RECOMPUTED)
        pin = find_declined_in_any_layout(&client->lessee->cache, form, call->step);
    if (pin) {
        lease = take(pin, call->step, result);
        *is_current = lease->result.route == OVD_DECLINED ||
                      pin->generation == presence_generation(&client->lessee->presence,
                                                             &client->target, task->began_ns);
    }
    pthread_mutex_unlock(&client->lock);
    return lease;
}

/*
 * Gives the step `chosen`, which is good under `generation`, and swaps the caller's hold on that
 * for one on the step's lease. That is another if a second thread has settled the step meanwhile:
 * `known` is what the caller found there, or NULL.
 */
static struct lease *settle(ovd_client *client, uint64_t step, const struct lease *known,
                            struct lease *chosen, uint64_t generation,
                            struct ovd_call_result *result)
{
    pthread_mutex_lock(&client->lock);
    struct lease *cached = cache_find(&client->lessee->cache, &chosen->form);
    struct pin *pin = cached ? pins_find(cached->pins, step) : NULL;
    if (cached && !pin) {
        pin = pins_add(&cached->pins, step, chosen);
    } else if (pin && pin->lease == known) {
        pins_replace(cached->pins, pin, chosen);
        pin->generation = generation;
    }

    struct lease *lease = pin ? take(pin, step, result) : lease_hold(chosen);
    pthread_mutex_unlock(&client->lock);
    lease_drop(chosen);
    return lease;
}

int step_obtain_lease(struct task *task, const struct ovd_call *call, const struct form *form,
                      const struct site_kind *kind, struct lease **lease,
                      struct ovd_call_result *result)
{
    bool is_current = false;
    struct lease *known = find(task, call, form, &is_current, result);

    *lease = known;
    if (is_current)
        return 0;

    int rc = obtain_lease(task, call, form, kind, lease, result);
    uint64_t generation = *lease ? (*lease)->generation : 0;
    if (!rc && known && !(*lease && lease_has_same_kernel(known, *lease)) &&
        ask_if_allowed(task, known, &generation)) {
        lease_drop(*lease);
        *lease = lease_hold(known);
    }
    if (!rc && *lease)
        *lease = settle(task->client, call->step, known, *lease, generation, result);
    else if (known)
        result->flags |= OVD_RESULT_CHANGED;
    lease_drop(known);
    return rc;
}
