#include "client/lib/lease/step.h"

#include "client/lib/lease/ask.h"
#include "client/lib/lease/client_leases.h"
#include "client/lib/lease/obtain.h"
#include "client/lib/lease/step_history.h"

/* Needs the lock. */
static struct lease *hold_lease_of(const struct step_range *range, uint64_t step,
                                   struct ovd_call_result *result)
{
    if (step <= range->changed_until)
        result->flags |= OVD_RESULT_CHANGED;
    return lease_hold(range->lease);
}

/*
 * Finds a range in which this step declined the same call with other strides. A tensor that was
 * offloaded before a recomputation may come back in another layout. Needs the lock.
 */
static struct step_range *find_declined_in_any_layout(struct lru_table *cache,
                                                      const struct call_key *key, uint64_t step)
{
    for (struct lease *each = cache_oldest(cache); each; each = cache_newer(each)) {
        struct step_range *range = step_history_find(each->history, step);

        if (range && range->lease->result.route == OVD_DECLINED &&
            call_key_equal_but_for_layout(key, &each->key))
            return range;
    }
    return NULL;
}

/*
 * Holds and returns the lease that this step has had, or NULL. *is_current is false if its kernel
 * may have been denied since.
 */
static struct lease *find(struct api_call *api, const struct ovd_call *call,
                          const struct call_key *key, bool *is_current,
                          struct ovd_call_result *result)
{
    ovd_client *client = api->client;
    struct lease *lease = NULL;

    pthread_mutex_lock(&client->lock);
    struct lease *cached = cache_find(&client->leases->cache, key);
    struct step_range *range = cached ? step_history_find(cached->history, call->step) : NULL;
    if (range && (client_leases_validity(client, cached, 0, api->began_ns) != LEASE_CURRENT ||
                  !lease_has_same_kernel(cached, range->lease)))
        result->flags |= OVD_RESULT_OUTDATED;
    if (!range && call->flags & OVD_CALL_RECOMPUTED)
        range = find_declined_in_any_layout(&client->leases->cache, key, call->step);
    if (range) {
        lease = hold_lease_of(range, call->step, result);
        *is_current =
            lease->result.route == OVD_DECLINED ||
            range->generation == daemon_liveness_generation(&client->leases->liveness,
                                                            &client->endpoint, api->began_ns);
    }
    pthread_mutex_unlock(&client->lock);
    return lease;
}

/*
 * Records `chosen`, which is valid under `generation`, as the step's lease. `known` is the lease
 * that the caller found for the step earlier, or NULL. If another thread has recorded a different
 * one since, that one stays. Drops `chosen`, and holds and returns the step's lease.
 */
static struct lease *record_choice(ovd_client *client, uint64_t step, const struct lease *known,
                                   struct lease *chosen, uint64_t generation,
                                   struct ovd_call_result *result)
{
    pthread_mutex_lock(&client->lock);
    struct lease *cached = cache_find(&client->leases->cache, &chosen->key);
    struct step_range *range = cached ? step_history_find(cached->history, step) : NULL;
    if (cached && !range) {
        range = step_history_add(&cached->history, step, chosen);
    } else if (range && range->lease == known) {
        step_history_replace(cached->history, range, chosen);
        range->generation = generation;
    }

    struct lease *lease = range ? hold_lease_of(range, step, result) : lease_hold(chosen);
    pthread_mutex_unlock(&client->lock);
    lease_drop(chosen);
    return lease;
}

int step_obtain_lease(struct api_call *api, const struct ovd_call *call, const struct call_key *key,
                      const struct call_device_ops *device_ops, struct lease **lease,
                      struct ovd_call_result *result)
{
    bool is_current = false;
    struct lease *known = find(api, call, key, &is_current, result);

    *lease = known;
    if (is_current)
        return 0;

    int rc = obtain_lease(api, call, key, device_ops, lease, result);
    uint64_t generation = *lease ? (*lease)->generation : 0;
    if (!rc && known && !(*lease && lease_has_same_kernel(known, *lease)) &&
        ask_if_allowed(api, known, &generation)) {
        lease_drop(*lease);
        *lease = lease_hold(known);
    }
    if (!rc && *lease)
        *lease = record_choice(api->client, call->step, known, *lease, generation, result);
    else if (known)
        result->flags |= OVD_RESULT_CHANGED;
    lease_drop(known);
    return rc;
}
