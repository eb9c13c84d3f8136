/* Leases of guards: asking for one, and watching its kernel, which the caller runs itself. */
#include "base/clock.h"
#include "base/text.h"
#include "client/lib/argument.h"
#include "client/lib/lease/client_leases.h"
#include "client/lib/lease/obtain.h"

/* An ovd_guard_lease is a struct lease under another name. */
static struct lease *lease_of(const ovd_guard_lease *handle)
{
    return (struct lease *)handle;
}

static void describe(const struct lease *lease, struct ovd_guard_answer *answer)
{
    answer->result = lease->result;
    answer->settings = lease->settings;
    answer->needs_trial = lease->needs_trial;
    answer->is_pending = lease->pending;
    text_copy(answer->device, sizeof answer->device, lease->device.name);
    text_copy(answer->notes, sizeof answer->notes, lease->notes ? lease->notes : "");
}

int ovd_guard_ask(ovd_client *client, const struct ovd_guard_call *call, uint64_t flags,
                  int timeout_ms, ovd_guard_lease **handle, struct ovd_guard_answer *answer)
{
    const struct call_device_ops *device_ops = &call_device_host;
    uint64_t context = 0;
    struct call_key key;
    struct api_call api;
    struct lease *lease = NULL;

    if (api_call_begin(&api, client, timeout_ms) ||
        argument_check_flags(&api, "guard", flags, OVD_CALL_REPEATABLE) ||
        (call->gpu != OVD_HOST &&
         call_device_find_gpu(call->gpu, &device_ops, &context, &api.err)) ||
        call_key_of_guard(&api, call, context, &key))
        return api_call_end(&api, api.err.code);

    /* With OVD_CALL_WAIT, a pending answer is never taken from the cache. */
    int rc = obtain_lease(&api, &(struct ovd_call){.flags = flags | OVD_CALL_WAIT}, &key,
                          device_ops, &lease, NULL);
    if (rc) {
        lease_drop(lease);
        return api_call_end(&api, rc);
    }
    describe(lease, answer);
    *handle = (ovd_guard_lease *)lease;
    return 0;
}

ovd_guard_lease *ovd_guard_hold(ovd_guard_lease *handle)
{
    lease_hold(lease_of(handle));
    return handle;
}

void ovd_guard_release(ovd_guard_lease *handle)
{
    lease_drop(lease_of(handle));
}

int ovd_guard_is_current(ovd_client *client, const ovd_guard_lease *handle)
{
    const struct lease *lease = lease_of(handle);
    uint64_t now_ns = clock_now_ns();

    pthread_mutex_lock(&client->lock);
    enum lease_validity validity = client_leases_validity(client, lease, 0, now_ns);
    bool may_stay = validity == LEASE_RECHECK_DUE || !lease->generation;
    bool is_current =
        validity == LEASE_CURRENT ||
        (may_stay && daemon_liveness_is_backing_off(&client->leases->liveness, now_ns));
    pthread_mutex_unlock(&client->lock);
    return is_current;
}

int ovd_guard_is_revoked(ovd_client *client, const ovd_guard_lease *handle)
{
    pthread_mutex_lock(&client->lock);
    enum lease_validity validity =
        client_leases_validity(client, lease_of(handle), 0, clock_now_ns());
    pthread_mutex_unlock(&client->lock);
    return validity == LEASE_VOID;
}

void ovd_guard_count(const ovd_guard_lease *handle)
{
    struct ledger_record *record = lease_of(handle)->record;

    if (record)
        atomic_fetch_add_explicit(&record->calls, 1, memory_order_relaxed);
}

/* A GPU kernel's host code may be waiting for other work on its stream, so it is only a suspect. */
struct ovd_guard_launch ovd_guard_enter(ovd_client *client, const ovd_guard_lease *handle,
                                        int may_compile)
{
    static _Thread_local uint64_t number;
    const struct lease *lease = lease_of(handle);
    struct client_leases *leases = client->leases;
    bool is_uncertain = may_compile || lease->key.context;
    struct ovd_guard_launch launch = {
        fault_log_enter(&leases->fault_log, &client->lock, lease->record),
        host_progress_enter(&leases->watcher.host, holdings_index(&leases->holdings, lease->record),
                            number++, is_uncertain ? STALL_SUSPECTED : STALL_HUNG)};

    watcher_ensure(&leases->watcher, false);
    lease->record->running++;
    return launch;
}

void ovd_guard_leave(const ovd_guard_lease *handle, struct ovd_guard_launch launch)
{
    lease_of(handle)->record->running--;
    host_progress_leave(launch.watched);
    fault_log_leave(launch.robust);
}

void ovd_guard_follow(ovd_client *client, const ovd_guard_lease *handle, void *stream)
{
    const struct lease *lease = lease_of(handle);
    struct watcher *watcher = &client->leases->watcher;
    size_t record = holdings_index(&client->leases->holdings, lease->record);

    /* The default stream cannot be captured. */
    if (stream && lease->device.ops->is_capturing(stream)) {
        lease->record->captured = 1;
        return;
    }
    stream_progress_follow(&watcher->streams,
                           &(struct stream_launch){.lease = lease,
                                                   .stream = stream,
                                                   .record = record,
                                                   .limit_ms = watcher->stalls.limit_ms[record]});
    watcher_ensure(watcher, true);
}
