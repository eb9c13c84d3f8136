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

/* The job may need a GPU's memory before its next call, so no more than this is kept on one. */
#define GPU_SPARE_LIMIT_BYTES (32 << 20)

/* Beyond the launch's deadline: for the queue, a new executor and the reference. */
#define GRACE_MS 5000

struct staging {
    ovd_buffer *buffer;
    char *address;
    uint64_t offsets[OVD_MAX_OPERANDS];
};

static bool can_run(struct task *task, const struct lease *lease, const struct ovd_call *call,
                    struct ovd_call_result *result)
{
    ovd_client *client = task->client;

    if (lease->site.kind->is_capturing(call->stream)) {
        lease_decline(result, DECLINED_CAPTURING, "a graph cannot capture an isolated call");
        return false;
    }
    /* Whole spans are copied, and what lies in a caller's gaps is not ours to write. */
    for (size_t i = 0; i < call->tensor_count; i++) {
        const struct lease_tensor *tensor = &lease->tensors[i];
        if (tensor->output && call->tensors[i].data &&
            !layout_is_dense(&lease->problem.operands[tensor->index].layout)) {
            lease_decline(result, DECLINED_UNSUPPORTED, "an isolated call's output has gaps");
            return false;
        }
    }
    pthread_mutex_lock(&client->lock);
    bool present = presence_may_ask(&client->lessee->presence, &client->target, task->began_ns);
    if (!present)
        lease_decline(result, DECLINED_NO_DAEMON, client->lessee->presence.why);
    if (call->step && !present)
        result->flags |= OVD_RESULT_CHANGED;
    pthread_mutex_unlock(&client->lock);
    return present;
}

static bool suits(const ovd_buffer *buffer, const struct site *site)
{
    return strcmp(buffer->device, site->kind == &site_host ? "" : site->device) == 0;
}

static ovd_buffer *take_spare(ovd_client *client, const struct site *site)
{
    ovd_buffer **spares = client->lessee->spares, *buffer = NULL;

    pthread_mutex_lock(&client->lock);
    for (int i = 0; !buffer && i < LESSEE_SPARE_BUFFERS; i++) {
        if (spares[i] && suits(spares[i], site)) {
            buffer = spares[i];
            spares[i] = NULL;
        }
    }
    pthread_mutex_unlock(&client->lock);
    return buffer;
}

/* The daemon lets go of it in its own time, so this need not wait. */
static void discard(ovd_buffer *buffer)
{
    ovd_buffer_release(buffer, 1);
}

static bool may_keep(ovd_buffer *const *spares, const ovd_buffer *buffer, const struct site *site)
{
    uint64_t bytes = ovd_buffer_size(buffer);

    for (int i = 0; i < LESSEE_SPARE_BUFFERS; i++)
        bytes += spares[i] && suits(spares[i], site) ? ovd_buffer_size(spares[i]) : 0;
    return site->kind == &site_host || bytes <= GPU_SPARE_LIMIT_BYTES;
}

static void keep_spare(ovd_client *client, ovd_buffer *buffer, const struct site *site)
{
    ovd_buffer **spares = client->lessee->spares;

    pthread_mutex_lock(&client->lock);
    bool keep = may_keep(spares, buffer, site);
    for (int i = 0; keep && buffer && i < LESSEE_SPARE_BUFFERS; i++) {
        if (!spares[i]) {
            spares[i] = buffer;
            buffer = NULL;
        }
    }
    pthread_mutex_unlock(&client->lock);
    discard(buffer);
}

/* Each copy is as aligned as its original, and in place if that is, so the shape is the same. */
static int stage(ovd_client *client, const struct lease *lease, int timeout_ms,
                 struct staging *staging)
{
    const struct site *site = &lease->site;
    uint64_t bytes = 0;
    int rc = 0;

    for (int i = 0; i < lease->form.tensor_count; i++) {
        staging->offsets[i] = bytes + (uint64_t)lease->form.tensors[i].align % OVD_MAX_ALIGN;
        if (lease_replaced(lease, i) < 0)
            bytes =
                ((staging->offsets[i] + lease->tensors[i].bytes) / TENSOR_ALIGN + 1) * TENSOR_ALIGN;
    }
    for (int i = 0; i < lease->form.tensor_count; i++) {
        int input = lease_replaced(lease, i);
        if (input >= 0)
            staging->offsets[i] = staging->offsets[input];
    }
    staging->buffer = take_spare(client, site);
    if (ovd_buffer_size(staging->buffer) < bytes) {
        discard(staging->buffer);
        if (site->kind == &site_host || bytes < GPU_SPARE_LIMIT_BYTES / 2)
            bytes += bytes / 4 + LEAST_BUFFER_BYTES;
        rc = site->kind == &site_host
                 ? ovd_buffer_create_host(client, bytes, timeout_ms, &staging->buffer)
                 : ovd_buffer_create_device(client, site->device, bytes, timeout_ms,
                                            &staging->buffer);
    }
    return rc ? rc : ovd_buffer_map(staging->buffer, (void **)&staging->address);
}

/* The wait for the caller's own stream is not the daemon's doing, so the deadline moves by it. */
static int copy_in(struct task *task, const struct lease *lease, const struct ovd_call *call,
                   const struct staging *staging)
{
    const struct site_kind *kind = lease->site.kind;
    uint64_t began_ns = clock_now_ns();
    int rc = 0;

    for (size_t i = 0; !rc && i < call->tensor_count; i++) {
        const struct lease_tensor *tensor = &lease->tensors[i];

        if (tensor->bytes && (!tensor->output || (tensor->updated && !tensor->in_place)))
            rc = kind->copy(staging->address + staging->offsets[i], call->tensors[i].data,
                            tensor->bytes, call->stream, &task->err);
    }
    if (!rc)
        rc = kind->finish(call->stream, &task->err);
    task->deadline_ns += clock_now_ns() - began_ns;
    return rc;
}

static int copy_out(struct task *task, const struct lease *lease, const struct ovd_call *call,
                    const struct staging *staging)
{
    const struct site_kind *kind = lease->site.kind;
    void *addresses[OVD_MAX_OPERANDS];
    int rc = addresses_gather(task, lease, call, addresses);

    for (size_t i = 0; !rc && i < call->tensor_count; i++) {
        const struct lease_tensor *tensor = &lease->tensors[i];

        if (tensor->bytes && tensor->output)
            rc = kind->copy(addresses[i], staging->address + staging->offsets[i], tensor->bytes,
                            call->stream, &task->err);
    }
    return rc ? rc : kind->finish(call->stream, &task->err);
}

static int run(ovd_client *client, const struct lease *lease, const struct staging *staging,
               const char *only, int timeout_ms, struct ovd_result *outcome)
{
    const struct form *form = &lease->form;
    struct ovd_tensor tensors[OVD_MAX_OPERANDS];
    struct ovd_scalar scalars[OVD_MAX_SCALARS];
    struct ovd_request request = {sizeof request,    form->op,
                                  tensors,           (size_t)form->tensor_count,
                                  scalars,           (size_t)form->scalar_count,
                                  lease->site.device};

    for (int i = 0; i < form->tensor_count; i++) {
        const struct ovd_operand *given = &form->tensors[i];
        tensors[i] = (struct ovd_tensor){given->name,
                                         staging->buffer,
                                         staging->offsets[i],
                                         (enum ovd_dtype)given->dtype,
                                         (int)given->layout.rank,
                                         (const int64_t *)given->layout.size,
                                         (const int64_t *)given->layout.stride};
    }
    for (int i = 0; i < form->scalar_count; i++)
        scalars[i] = (struct ovd_scalar){form->scalars[i].name, form->scalars[i].value};
    return run_with_only(client, &request, only, timeout_ms, outcome);
}

static void give_up(ovd_client *client, int rc, struct ovd_call_result *result)
{
    bool absent =
        rc == ERR_NO_DAEMON || rc == ERR_DISCONNECTED || rc == ERR_TIMEOUT || rc == ERR_UNSETTLED;
    struct error why;

    error_format(&why, rc, "%s", ovd_last_error());
    lease_decline(result, absent ? DECLINED_NO_DAEMON : DECLINED_TROUBLE, why.message);
    if (!absent)
        return;
    pthread_mutex_lock(&client->lock);
    presence_lose(&client->lessee->presence, &why);
    pthread_mutex_unlock(&client->lock);
}

static int patience_ms(const struct task *task, const struct lease *lease)
{
    uint64_t left_ms = clock_ms_until(task->deadline_ns), ms = lease->launch_timeout_ms + GRACE_MS;

    return (int)(left_ms < ms ? left_ms + !left_ms : ms);
}

/* The daemon chooses afresh for each run, and knows nothing of a freeze. */
static void take_outcome(ovd_client *client, const struct ovd_result *outcome,
                         struct ovd_call_result *result)
{
    pthread_mutex_lock(&client->lock);
    bool frozen = client->lessee->holdings.frozen;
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

int isolated_run(struct task *task, const struct lease *lease, const struct ovd_call *call,
                 struct ovd_call_result *result)
{
    ovd_client *client = task->client;
    struct ovd_result outcome = {sizeof outcome};
    struct staging staging = {0};

    if (!can_run(task, lease, call, result))
        return 0;

    int refusal = stage(client, lease, patience_ms(task, lease), &staging);
    int rc = refusal ? 0 : copy_in(task, lease, call, &staging);
    if (!refusal && !rc)
        refusal = run(client, lease, &staging, call->step ? lease->result.served_by : NULL,
                      patience_ms(task, lease), &outcome);
    if (refusal)
        give_up(client, refusal, result);
    else if (!rc)
        take_outcome(client, &outcome, result);
    if (call->step && strcmp(result->served_by, lease->result.served_by) != 0)
        result->flags |= OVD_RESULT_CHANGED;
    if (!rc && result->route != OVD_DECLINED)
        rc = copy_out(task, lease, call, &staging);

    /* After a failure, the daemon or the stream may still be using the buffer. */
    if (refusal || rc)
        discard(staging.buffer);
    else
        keep_spare(client, staging.buffer, &lease->site);
    return rc;
}
