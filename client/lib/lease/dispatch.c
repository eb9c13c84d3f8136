/* ovd_dispatch: makes a call's key, obtains the lease for that key, and launches its kernels. */
#include <sys/param.h>

#include "client/lib/argument.h"
#include "client/lib/lease/addresses.h"
#include "client/lib/lease/client_leases.h"
#include "client/lib/lease/isolated.h"
#include "client/lib/lease/obtain.h"
#include "client/lib/lease/reference.h"
#include "client/lib/lease/sampling.h"
#include "client/lib/lease/step.h"

#define KNOWN_FLAGS                                                                     \
    (OVD_CALL_WAIT | OVD_CALL_OR_REFERENCE | OVD_CALL_CHECKED | OVD_CALL_WAIT_BRIEFLY | \
     OVD_CALL_REPEATABLE | OVD_CALL_RECOMPUTED)

/* The smallest sizes of the structs that are accepted. The fields after these are optional. */
#define LEAST_CALL_BYTES offsetof(struct ovd_call, step)
#define LEAST_RESULT_BYTES offsetof(struct ovd_call_result, flags)

static int launch_plan(struct api_call *api, const struct lease *lease, const struct ovd_call *call,
                       const struct plan_memory *memory)
{
    return lease->device.ops->launch(&lease->plan, lease->kernels, &lease->problem, memory,
                                     call->stream, &api->err);
}

/* Runs a leased kernel so that a death or a hang in it is reported. `number` counts its calls. */
static int run_on_host(struct api_call *api, const struct lease *lease, const struct ovd_call *call,
                       const struct plan_memory *memory, uint64_t number)
{
    struct client_leases *leases = api->client->leases;
    struct ledger_record *record = lease->record;

    struct robust_list_head *robust =
        fault_log_enter(&leases->fault_log, &api->client->lock, record);
    struct host_call *watched = host_progress_enter(
        &leases->watcher.host, holdings_index(&leases->holdings, record), number, STALL_HUNG);
    watcher_ensure(&leases->watcher, false);
    record->running++;
    int rc = launch_plan(api, lease, call, memory);
    record->running--;
    host_progress_leave(watched);
    fault_log_leave(robust);
    return rc;
}

/* Launches a leased kernel so that a hang in it is reported, unless a graph is capturing it. */
static int launch_on_gpu(struct api_call *api, const struct lease *lease,
                         const struct ovd_call *call, const struct plan_memory *memory)
{
    struct watcher *watcher = &api->client->leases->watcher;
    size_t record = holdings_index(&api->client->leases->holdings, lease->record);
    struct stream_launch watched = {.lease = lease,
                                    .stream = call->stream,
                                    .record = record,
                                    .timed = watcher->stalls.timed[record],
                                    .limit_ms = watcher->stalls.limit_ms[record],
                                    .now_ns = api->began_ns};

    if (lease->device.ops->is_capturing(call->stream)) {
        lease->record->captured = 1;
        return launch_plan(api, lease, call, memory);
    }
    stream_progress_enter(&watcher->streams, &watched);
    watcher_ensure(watcher, true);
    int rc = launch_plan(api, lease, call, memory);
    stream_progress_leave(&watched);
    return rc;
}

static int launch(struct api_call *api, const struct lease *lease, const struct ovd_call *call)
{
    struct plan_memory memory = {0};
    void *addresses[OVD_MAX_OPERANDS];

    if (addresses_gather(api, lease, call, addresses))
        return api->err.code;
    for (size_t i = 0; i < call->tensor_count; i++)
        memory.operands[lease->tensors[i].index] = addresses[i];
    if (lease->plan.workspace_bytes) {
        void *block;
        if (addresses_allocate(api, call, OVD_WORKSPACE,
                               (uint64_t)lease->plan.workspace_bytes + PLAN_WORKSPACE_ALIGN - 1,
                               &block))
            return api->err.code;
        memory.workspace = (char *)block + -(uintptr_t)block % PLAN_WORKSPACE_ALIGN;
    }
    if (!lease->record)
        return launch_plan(api, lease, call, &memory);

    uint64_t number = atomic_fetch_add_explicit(&lease->record->calls, 1, memory_order_relaxed);
    if (call->sample && lease->settings.audit_auto)
        sampling_offer(api, lease, call, number);
    return lease->device.ops == &call_device_host ? run_on_host(api, lease, call, &memory, number)
                                                  : launch_on_gpu(api, lease, call, &memory);
}

/* Runs the call by the lease's route. It may still set *result to declined. */
static int serve(struct api_call *api, const struct lease *lease, const struct ovd_call *call,
                 struct ovd_call_result *result)
{
    if (addresses_check(api, lease, call))
        return api->err.code;
    if (result->route == OVD_ISOLATED)
        return isolated_run(api, lease, call, result);
    if (result->route == OVD_LEASED && lease->plan.workspace_bytes && !call->allocate) {
        lease_decline(result, DECLINED_UNSUPPORTED,
                      "it needs workspace, and call.allocate is NULL");
        return 0;
    }
    return launch(api, lease, call);
}

static int serve_override(struct api_call *api, const struct ovd_call *call,
                          const struct call_key *key, const struct call_device_ops *device_ops,
                          struct ovd_call_result *result)
{
    struct lease *lease;
    int rc =
        (call->step ? step_obtain_lease : obtain_lease)(api, call, key, device_ops, &lease, result);

    if (!rc && lease) {
        uint64_t flags = result->flags;

        *result = lease->result;
        result->flags |= flags;
        if (result->route != OVD_DECLINED)
            rc = serve(api, lease, call, result);
        else if (lease->record)
            atomic_fetch_add_explicit(&lease->record->calls, 1, memory_order_relaxed);
    }
    lease_drop(lease);
    return rc;
}

/* For a declined call with OVD_CALL_CHECKED or OVD_CALL_OR_REFERENCE. It keeps its reason. */
static int check_or_serve_reference(struct api_call *api, const struct ovd_call *call,
                                    struct call_key *key, const struct call_device_ops *device_ops,
                                    struct ovd_call_result *result)
{
    struct lease *lease;

    key->purpose =
        call->flags & OVD_CALL_OR_REFERENCE ? CALL_KEY_FOR_REFERENCE : CALL_KEY_FOR_CHECK;

    int rc = reference_obtain_lease(api, key, device_ops, &lease);
    if (!rc && key->purpose == CALL_KEY_FOR_CHECK) {
        rc = addresses_check(api, lease, call);
    } else if (!rc) {
        result->route = OVD_REFERENCE;
        memcpy(result->served_by, lease->result.served_by, sizeof result->served_by);
        rc = serve(api, lease, call, result);
    }
    lease_drop(lease);
    return rc;
}

static int dispatch(struct api_call *api, const struct ovd_call *call,
                    struct ovd_call_result *result)
{
    const struct call_device_ops *device_ops = &call_device_host;
    uint64_t context = 0;
    struct call_key key;

    if (argument_check_flags(api, "call", call->flags, KNOWN_FLAGS) ||
        (call->gpu != OVD_HOST &&
         call_device_find_gpu(call->gpu, &device_ops, &context, &api->err)) ||
        call_key_of_call(api, call, context, &key))
        return api->err.code;

    int rc = serve_override(api, call, &key, device_ops, result);
    if (!rc && result->route == OVD_DECLINED &&
        call->flags & (OVD_CALL_OR_REFERENCE | OVD_CALL_CHECKED))
        rc = check_or_serve_reference(api, call, &key, device_ops, result);
    return rc;
}

/*
 * Dispatches on full-sized copies of the structs. That is for a caller built with an older ovd.h,
 * and for OVD_CALL_REPEATABLE, which implies OVD_CALL_WAIT.
 */
static int dispatch_copies(struct api_call *api, const struct ovd_call *call,
                           struct ovd_call_result *result)
{
    struct ovd_call whole_call = {0};
    struct ovd_call_result whole_result = {0};

    memcpy(&whole_call, call, MIN(call->size, sizeof *call));
    if (whole_call.flags & OVD_CALL_REPEATABLE)
        whole_call.flags |= OVD_CALL_WAIT;

    int rc = dispatch(api, &whole_call, &whole_result);
    memcpy(result, &whole_result, MIN(result->size, sizeof *result));
    return rc;
}

int ovd_dispatch(ovd_client *client, const struct ovd_call *call, int timeout_ms,
                 struct ovd_call_result *result)
{
    struct api_call api;

    if (api_call_begin(&api, client, timeout_ms) ||
        argument_clear_result(&api, "call_result", result, LEAST_RESULT_BYTES) ||
        argument_check_struct(&api, "call", call, LEAST_CALL_BYTES, sizeof *call))
        return api_call_end(&api, api.err.code);

    size_t result_bytes = result->size;
    bool is_whole = call->size >= sizeof *call && result_bytes >= sizeof *result &&
                    !(call->flags & OVD_CALL_REPEATABLE);
    int rc = (is_whole ? dispatch : dispatch_copies)(&api, call, result);

    result->size = result_bytes;
    return api_call_end(&api, rc);
}
