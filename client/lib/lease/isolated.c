#include "client/lib/lease/isolated.h"

#include "base/clock.h"
#include "base/text.h"
#include "client/lib/buffer.h"
#include "client/lib/lease/addresses.h"
#include "client/lib/lease/client_leases.h"
#include "client/lib/run.h"
#include "kernels/contract/layout.h"

#define TENSOR_ALIGN 256
#define LEAST_BUFFER_BYTES (2 << 20)

/* The most bytes of spare buffers to keep on one GPU, since the job may need that memory itself. */
#define GPU_SPARE_LIMIT_BYTES (32 << 20)

/* Added to the launch timeout, for waiting in the queue, starting an executor and falling back. */
#define GRACE_MS 5000

struct staging {
    ovd_buffer *buffer;
    char *address;
    uint64_t offsets[OVD_MAX_OPERANDS];
};

static bool can_run(struct api_call *api, const struct lease *lease, const struct ovd_call *call,
                    struct ovd_call_result *result)
{
    ovd_client *client = api->client;

    if (lease->device.ops->is_capturing(call->stream)) {
        lease_decline(result, DECLINED_CAPTURING, "a graph cannot capture an isolated call");
        return false;
    }
    /* An output is copied back as one span, which would overwrite the caller's data in any gaps. */
    for (size_t i = 0; i < call->tensor_count; i++) {
        const struct lease_tensor *tensor = &lease->tensors[i];
        if (tensor->output && call->tensors[i].data &&
            !layout_is_dense(&lease->problem.operands[tensor->index].layout)) {
            lease_decline(result, DECLINED_UNSUPPORTED, "an isolated call's output has gaps");
            return false;
        }
    }
    pthread_mutex_lock(&client->lock);
    bool answering =
        daemon_liveness_may_ask(&client->leases->liveness, &client->endpoint, api->began_ns);
    if (!answering)
        lease_decline(result, DECLINED_NO_DAEMON, client->leases->liveness.why);
    if (call->step && !answering)
        result->flags |= OVD_RESULT_CHANGED;
    pthread_mutex_unlock(&client->lock);
    return answering;
}

static bool is_on_device(const ovd_buffer *buffer, const struct call_device *device)
{
    return strcmp(buffer->device, device->ops == &call_device_host ? "" : device->name) == 0;
}

static ovd_buffer *take_spare(ovd_client *client, const struct call_device *device)
{
    ovd_buffer **spares = client->leases->spares, *buffer = NULL;

    pthread_mutex_lock(&client->lock);
    for (int i = 0; !buffer && i < ISOLATED_SPARE_BUFFERS; i++) {
        if (spares[i] && is_on_device(spares[i], device)) {
            buffer = spares[i];
            spares[i] = NULL;
        }
    }
    pthread_mutex_unlock(&client->lock);
    return buffer;
}

/* The timeout is tiny, since the daemon releases the buffer even after the wait has timed out. */
static void discard(ovd_buffer *buffer)
{
    ovd_buffer_release(buffer, 1);
}

static bool may_keep(ovd_buffer *const *spares, const ovd_buffer *buffer,
                     const struct call_device *device)
{
    uint64_t bytes = ovd_buffer_size(buffer);

    for (int i = 0; i < ISOLATED_SPARE_BUFFERS; i++)
        bytes += spares[i] && is_on_device(spares[i], device) ? ovd_buffer_size(spares[i]) : 0;
    return device->ops == &call_device_host || bytes <= GPU_SPARE_LIMIT_BYTES;
}

static void keep_spare(ovd_client *client, ovd_buffer *buffer, const struct call_device *device)
{
    ovd_buffer **spares = client->leases->spares;

    pthread_mutex_lock(&client->lock);
    bool keep = may_keep(spares, buffer, device);
    for (int i = 0; keep && buffer && i < ISOLATED_SPARE_BUFFERS; i++) {
        if (!spares[i]) {
            spares[i] = buffer;
            buffer = NULL;
        }
    }
    pthread_mutex_unlock(&client->lock);
    discard(buffer);
}

/*
 * Gets a buffer, and lays the tensors out in it. Each copy keeps its original's alignment, and an
 * in-place output shares its input's copy, so the daemon sees the same shape.
 */
static int stage(ovd_client *client, const struct lease *lease, int timeout_ms,
                 struct staging *staging)
{
    const struct call_device *device = &lease->device;
    uint64_t bytes = 0;
    int rc = 0;

    for (int i = 0; i < lease->key.tensor_count; i++) {
        staging->offsets[i] = bytes + (uint64_t)lease->key.tensors[i].align % OVD_MAX_ALIGN;
        if (lease_replaced(lease, i) < 0)
            bytes =
                ((staging->offsets[i] + lease->tensors[i].bytes) / TENSOR_ALIGN + 1) * TENSOR_ALIGN;
    }
    for (int i = 0; i < lease->key.tensor_count; i++) {
        int input = lease_replaced(lease, i);
        if (input >= 0)
            staging->offsets[i] = staging->offsets[input];
    }
    staging->buffer = take_spare(client, device);
    if (ovd_buffer_size(staging->buffer) < bytes) {
        discard(staging->buffer);
        if (device->ops == &call_device_host || bytes < GPU_SPARE_LIMIT_BYTES / 2)
            bytes += bytes / 4 + LEAST_BUFFER_BYTES;
        rc = device->ops == &call_device_host
                 ? ovd_buffer_create_host(client, bytes, timeout_ms, &staging->buffer)
                 : ovd_buffer_create_device(client, device->name, bytes, timeout_ms,
                                            &staging->buffer);
    }
    return rc ? rc : ovd_buffer_map(staging->buffer, (void **)&staging->address);
}

/* The wait for the caller's stream is not the daemon's time, so it extends the deadline. */
static int copy_in(struct api_call *api, const struct lease *lease, const struct ovd_call *call,
                   const struct staging *staging)
{
    const struct call_device_ops *device_ops = lease->device.ops;
    uint64_t began_ns = clock_now_ns();
    int rc = 0;

    for (size_t i = 0; !rc && i < call->tensor_count; i++) {
        const struct lease_tensor *tensor = &lease->tensors[i];

        if (tensor->bytes && (!tensor->output || (tensor->updated && !tensor->in_place)))
            rc = device_ops->copy(staging->address + staging->offsets[i], call->tensors[i].data,
                                  tensor->bytes, call->stream, &api->err);
    }
    if (!rc)
        rc = device_ops->finish(call->stream, &api->err);
    api->deadline_ns += clock_now_ns() - began_ns;
    return rc;
}

static int copy_out(struct api_call *api, const struct lease *lease, const struct ovd_call *call,
                    const struct staging *staging)
{
    const struct call_device_ops *device_ops = lease->device.ops;
    void *addresses[OVD_MAX_OPERANDS];
    int rc = addresses_gather(api, lease, call, addresses);

    for (size_t i = 0; !rc && i < call->tensor_count; i++) {
        const struct lease_tensor *tensor = &lease->tensors[i];

        if (tensor->bytes && tensor->output)
            rc = device_ops->copy(addresses[i], staging->address + staging->offsets[i],
                                  tensor->bytes, call->stream, &api->err);
    }
    return rc ? rc : device_ops->finish(call->stream, &api->err);
}

static int run(ovd_client *client, const struct lease *lease, const struct staging *staging,
               const char *only, int timeout_ms, struct ovd_result *outcome)
{
    const struct call_key *key = &lease->key;
    struct ovd_tensor tensors[OVD_MAX_OPERANDS];
    struct ovd_scalar scalars[OVD_MAX_SCALARS];
    struct ovd_request request = {sizeof request,    key->op,
                                  tensors,           (size_t)key->tensor_count,
                                  scalars,           (size_t)key->scalar_count,
                                  lease->device.name};

    for (int i = 0; i < key->tensor_count; i++) {
        const struct ovd_operand *given = &key->tensors[i];
        tensors[i] = (struct ovd_tensor){given->name,
                                         staging->buffer,
                                         staging->offsets[i],
                                         (enum ovd_dtype)given->dtype,
                                         (int)given->layout.rank,
                                         (const int64_t *)given->layout.size,
                                         (const int64_t *)given->layout.stride};
    }
    for (int i = 0; i < key->scalar_count; i++)
        scalars[i] = (struct ovd_scalar){key->scalars[i].name, key->scalars[i].value};
    return run_with_only(client, &request, only, timeout_ms, outcome);
}

static void decline_after_failure(ovd_client *client, int rc, struct ovd_call_result *result)
{
    bool absent =
        rc == ERR_NO_DAEMON || rc == ERR_DISCONNECTED || rc == ERR_TIMEOUT || rc == ERR_UNSETTLED;
    struct error why;

    error_format(&why, rc, "%s", ovd_last_error());
    lease_decline(result, absent ? DECLINED_NO_DAEMON : DECLINED_TROUBLE, why.message);
    if (!absent)
        return;
    pthread_mutex_lock(&client->lock);
    daemon_liveness_note_failure(&client->leases->liveness, &why);
    pthread_mutex_unlock(&client->lock);
}

static int run_timeout_ms(const struct api_call *api, const struct lease *lease)
{
    uint64_t left_ms = clock_ms_until(api->deadline_ns), ms = lease->launch_timeout_ms + GRACE_MS;

    return (int)(left_ms < ms ? left_ms + !left_ms : ms);
}

/* The daemon chooses each run's kernel, and knows nothing of ovd_freeze, so check its choice. */
static void take_outcome(ovd_client *client, const struct ovd_result *outcome,
                         struct ovd_call_result *result)
{
    pthread_mutex_lock(&client->lock);
    bool frozen = client->leases->holdings.frozen;
    pthread_mutex_unlock(&client->lock);

    if (frozen && strcmp(outcome->served_by, result->served_by) != 0) {
        lease_decline(result, DECLINED_FROZEN, "the daemon ran another kernel than at the freeze");
        return;
    }
    text_copy(result->served_by, sizeof result->served_by, outcome->served_by);
    if (*outcome->reason) {
        text_copy(result->reason, sizeof result->reason, outcome->reason);
        text_copy(result->detail, sizeof result->detail, outcome->detail);
    }
}

int isolated_run(struct api_call *api, const struct lease *lease, const struct ovd_call *call,
                 struct ovd_call_result *result)
{
    ovd_client *client = api->client;
    struct ovd_result outcome = {sizeof outcome};
    struct staging staging = {0};

    if (!can_run(api, lease, call, result))
        return 0;

    int daemon_rc = stage(client, lease, run_timeout_ms(api, lease), &staging);
    int rc = daemon_rc ? 0 : copy_in(api, lease, call, &staging);
    if (!daemon_rc && !rc)
        daemon_rc = run(client, lease, &staging, call->step ? lease->result.served_by : NULL,
                        run_timeout_ms(api, lease), &outcome);
    if (daemon_rc)
        decline_after_failure(client, daemon_rc, result);
    else if (!rc)
        take_outcome(client, &outcome, result);
    if (call->step && strcmp(result->served_by, lease->result.served_by) != 0)
        result->flags |= OVD_RESULT_CHANGED;
    if (!rc && result->route != OVD_DECLINED)
        rc = copy_out(api, lease, call, &staging);

    /* After a failure, the daemon or the stream may still be using the buffer. */
    if (daemon_rc || rc)
        discard(staging.buffer);
    else
        keep_spare(client, staging.buffer, &lease->device);
    return rc;
}
