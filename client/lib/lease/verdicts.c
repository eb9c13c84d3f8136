/* ovd_await_verdicts: asks again for each void or pending lease, and waits for its verdict. */
#include "base/clock.h"
#include "client/lib/lease/ask.h"
#include "client/lib/lease/client_leases.h"

static bool needs_verdict(ovd_client *client, const struct lease *lease)
{
    return lease->key.purpose == CALL_KEY_FOR_OVERRIDE &&
           client_leases_validity(client, lease, OVD_CALL_WAIT, clock_now_ns()) != LEASE_CURRENT;
}

/* The caller has chosen to wait, so even a daemon that was silent is asked. */
static int ask_again(struct api_call *api, const struct lease *old, bool wait, bool *pending)
{
    const struct call_device_ops *device_ops = old->device.ops;
    struct lease *fresh = NULL;

    if (device_ops->enter(&old->device, &api->err))
        return api->err.code;

    int rc = lease_create(api, &old->key, device_ops, &fresh);
    uint64_t flags = (wait ? OVD_CALL_WAIT : 0) | (old->repeatable ? OVD_CALL_REPEATABLE : 0);
    if (!rc && ask_for(api, fresh, (struct ask_options){flags}))
        rc = ERR_NO_DAEMON;
    *pending = rc || fresh->pending;
    device_ops->leave();
    lease_drop(fresh);
    return rc;
}

/*
 * Asks for each lease while more than `least_ms` is left. Those that are still pending, or that
 * were not asked for, stay in the list.
 */
static int ask_all(struct api_call *api, struct lease_list *list, bool wait, uint64_t least_ms)
{
    size_t kept = 0;
    int rc = 0;

    for (size_t i = 0; i < list->count; i++) {
        bool pending = true;

        if (!rc && clock_ms_until(api->deadline_ns) > least_ms)
            rc = ask_again(api, list->leases[i], wait, &pending);
        if (pending)
            list->leases[kept++] = list->leases[i];
        else
            lease_drop(list->leases[i]);
    }
    list->count = kept;
    return rc;
}

int ovd_await_verdicts(ovd_client *client, int timeout_ms)
{
    struct lease_list list;
    struct api_call api;

    if (api_call_begin(&api, client, timeout_ms) ||
        client_leases_select(&api, needs_verdict, &list))
        return api_call_end(&api, api.err.code);

    /* The first round does not wait. It starts every compile, so that they run in parallel. */
    uint64_t half_ms = (uint64_t)timeout_ms / 2;
    int rc = ask_all(&api, &list, false, half_ms < ASK_LEAST_WAIT_MS ? half_ms : ASK_LEAST_WAIT_MS);
    if (!rc)
        rc = ask_all(&api, &list, true, ASK_LEAST_WAIT_MS);
    if (!rc && list.count)
        rc = api_call_fail(&api, ERR_TIMEOUT, "%zu shapes have no verdict yet", list.count);
    client_leases_drop_list(&list);
    return api_call_end(&api, rc);
}
