#include "client/lib/lease/obtain.h"

#include "client/lib/lease/ask.h"
#include "client/lib/lease/client_leases.h"

/* Caches a lease that declines for lack of a daemon, so that ovd_await_verdicts asks again. */
static void store_no_daemon(ovd_client *client, struct lease *lease)
{
    pthread_mutex_lock(&client->lock);
    lease_decline(&lease->result, DECLINED_NO_DAEMON, client->leases->liveness.why);
    cache_insert(&client->leases->cache, lease);
    pthread_mutex_unlock(&client->lock);
}

/*
 * Replaces *lease, which may be NULL, with a new one. NULL `options` mean that the daemon is not to
 * be asked. With `keep`, *lease stays if no daemon answers.
 */
static int renew(struct api_call *api, const struct call_key *key,
                 const struct call_device_ops *device_ops, const struct ask_options *options,
                 bool keep, struct lease **lease)
{
    struct lease *fresh;
    int rc = lease_create(api, key, device_ops, &fresh);

    if (rc)
        return rc;
    if (!options || ask_for(api, fresh, *options)) {
        if (keep) {
            lease_drop(fresh);
            return 0;
        }
        store_no_daemon(api->client, fresh);
    }
    lease_drop(*lease);
    *lease = fresh;
    return 0;
}

int obtain_lease(struct api_call *api, const struct ovd_call *call, const struct call_key *key,
                 const struct call_device_ops *device_ops, struct lease **lease,
                 struct ovd_call_result *result)
{
    ovd_client *client = api->client;
    struct ask_options options = {call->flags, .call = call};

    pthread_mutex_lock(&client->lock);
    struct lease *held = cache_find(&client->leases->cache, key);
    enum lease_validity validity = client_leases_validity(client, held, call->flags, api->began_ns);
    bool may_ask =
        validity != LEASE_CURRENT &&
        daemon_liveness_may_ask(&client->leases->liveness, &client->endpoint, api->began_ns);
    *lease = held ? lease_hold(held) : NULL;
    pthread_mutex_unlock(&client->lock);
    if (validity == LEASE_CURRENT)
        return 0;

    bool leased = held && held->result.route == OVD_LEASED;
    bool keep = leased ? validity == LEASE_RECHECK_DUE
                       : held && strcmp(held->result.reason, DECLINED_NO_DAEMON) == 0;
    if (keep && !may_ask)
        return 0;

    /*
     * A capture can load no code, so asking for a better kernel could only lose this one. A guard
     * has no code to load.
     */
    options.capturing =
        key->purpose != CALL_KEY_FOR_GUARD && device_ops->is_capturing(call->stream);
    if (options.capturing && leased && keep)
        return 0;
    /*
     * During a capture, ask only for a key that had a leased kernel. Any denial voids every lease,
     * so the answer is likely to be the same kernel, whose code is loaded.
     */
    if (options.capturing && !leased) {
        lease_drop(held);
        *lease = NULL;
        lease_decline(result, DECLINED_CAPTURING, "the shape had no lease when the capture began");
        return 0;
    }
    return renew(api, key, device_ops, may_ask ? &options : NULL, keep && leased, lease);
}
