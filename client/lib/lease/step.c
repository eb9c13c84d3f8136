#include "client/lib/lease/step.h"

#include "client/lib/lease/ask.h"
#include "client/lib/lease/lessee.h"
#include "client/lib/lease/obtain.h"
#include "client/lib/lease/pins.h"

/* With the lock held. */
static struct lease *take(const struct pin *pin, uint64_t step, struct ovd_call_result *result)
{
    result->changed = step <= pin->changed_until;
    return lease_hold(pin->lease);
}

/* The step's lease, or NULL. Unless *is_current, it may have been denied since. */
static struct lease *find(struct task *task, const struct form *form, uint64_t step,
                          bool *is_current, struct ovd_call_result *result)
{
    ovd_client *client = task->client;
    struct lease *lease = NULL;

    pthread_mutex_lock(&client->lock);
    struct lease *cached = cache_find(&client->lessee->cache, form);
    struct pin *pin = cached ? pins_find(cached->pins, step) : NULL;
    if (pin) {
        lease = take(pin, step, result);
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
    struct lease *known = find(task, form, call->step, &is_current, result);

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
    else
        result->changed = known != NULL;
    lease_drop(known);
    return rc;
}
