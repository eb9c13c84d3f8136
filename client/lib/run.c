#include "client/lib/run.h"

#include "base/text.h"
#include "client/lib/argument.h"
#include "client/lib/buffer.h"
#include "client/lib/connector.h"
#include "client/lib/exchange.h"
#include "client/lib/gpu.h"

#define RUN_MAX_TENSORS EXCHANGE_MAX_BUFFERS
#define RUN_MAX_SCALARS 32
#define RUN_KNOWN_FLAGS (OVD_RUN_WAIT | OVD_RUN_REFERENCE | OVD_RUN_SYNC_STREAM | OVD_RUN_GPU_CLOCK)

/*
 * A run as a protobuf message, which points into the caller's request. It lives on the stack, so
 * that encoding allocates nothing.
 */
struct encoded_run {
    const struct ovd_request *source;
    Ovd__Request request;
    Ovd__Run run;
    Ovd__Tensor tensors[RUN_MAX_TENSORS], *tensor_list[RUN_MAX_TENSORS];
    Ovd__Scalar scalars[RUN_MAX_SCALARS], *scalar_list[RUN_MAX_SCALARS];
    struct exchange_buffers buffers;
    struct exchange_args args;
};

static int check_request(struct api_call *api, const struct ovd_request *request)
{
    int rc = argument_check_struct(api, "request", request, sizeof *request, sizeof *request);

    if (!rc)
        rc = argument_check_flags(api, "request", request->flags, RUN_KNOWN_FLAGS);
    if (rc)
        return rc;
    if (!request->op)
        return api_call_fail(api, ERR_INVALID, "request.op is NULL");
    rc = argument_check_array(api, "request.tensors", request->tensors, request->tensor_count,
                              RUN_MAX_TENSORS);
    if (rc)
        return rc;
    return argument_check_array(api, "request.scalars", request->scalars, request->scalar_count,
                                RUN_MAX_SCALARS);
}

/* Checks only what encoding needs. The daemon knows the ops, and checks the rest. */
static int encode_tensor(struct api_call *api, struct encoded_run *encoded, size_t index)
{
    const struct ovd_tensor *from = &encoded->source->tensors[index];
    Ovd__Tensor *to = &encoded->tensors[index];

    if (!from->name)
        return api_call_fail(api, ERR_INVALID, "tensor %zu has no name", index);
    if (!from->buffer)
        return api_call_fail(api, ERR_INVALID, "tensor '%s' has no buffer", from->name);
    if (from->buffer->client != api->client)
        return api_call_fail(api, ERR_INVALID, "tensor '%s' is in another client's buffer",
                             from->name);
    if (argument_check_sizes(api, from->name, from->rank, from->sizes))
        return ERR_INVALID;

    *to = (Ovd__Tensor)OVD__TENSOR__INIT;
    to->name = (char *)from->name;
    to->offset = from->offset;
    to->dtype = (Ovd__Dtype)from->dtype;
    to->n_sizes = (size_t)from->rank;
    to->sizes = (int64_t *)from->sizes;
    to->n_strides = from->strides ? (size_t)from->rank : 0;
    to->strides = (int64_t *)from->strides;
    encoded->tensor_list[index] = to;
    encoded->buffers.serials[index] = from->buffer->serial;
    return 0;
}

static int encode_scalar(struct api_call *api, struct encoded_run *encoded, size_t index)
{
    const struct ovd_scalar *from = &encoded->source->scalars[index];
    Ovd__Scalar *to = &encoded->scalars[index];

    if (!from->name)
        return api_call_fail(api, ERR_INVALID, "scalar %zu has no name", index);
    *to = (Ovd__Scalar)OVD__SCALAR__INIT;
    to->name = (char *)from->name;
    to->value = from->value;
    encoded->scalar_list[index] = to;
    return 0;
}

static int encode(struct api_call *api, struct encoded_run *encoded,
                  const struct ovd_request *source)
{
    Ovd__Run *run = &encoded->run;
    int rc = 0;

    encoded->source = source;
    encoded->buffers.count = source->tensor_count;
    for (size_t i = 0; !rc && i < source->tensor_count; i++)
        rc = encode_tensor(api, encoded, i);
    for (size_t i = 0; !rc && i < source->scalar_count; i++)
        rc = encode_scalar(api, encoded, i);

    *run = (Ovd__Run)OVD__RUN__INIT;
    run->op = (char *)source->op;
    run->n_tensors = source->tensor_count;
    run->tensors = encoded->tensor_list;
    run->n_scalars = source->scalar_count;
    run->scalars = encoded->scalar_list;
    if (source->device)
        run->device = (char *)source->device;
    run->wait = !!(source->flags & OVD_RUN_WAIT);
    run->reference = !!(source->flags & OVD_RUN_REFERENCE);
    run->gpu_clock = !!(source->flags & OVD_RUN_GPU_CLOCK);

    encoded->request = *REQUEST(RUN, run, run);
    encoded->args = (struct exchange_args){
        .request = &encoded->request, .request_fd = -1, .buffers = &encoded->buffers};
    return rc;
}

static int attempt(struct api_call *api, struct connection *connection, void *context)
{
    struct encoded_run *encoded = context;
    const struct ovd_request *source = encoded->source;
    int rc = exchange_settle(api, &encoded->buffers);

    for (size_t i = 0; !rc && i < source->tensor_count; i++)
        rc = buffer_id_on(api, connection, source->tensors[i].buffer, &encoded->tensors[i].buffer);
    return rc ? rc : exchange_perform(api, connection, &encoded->args);
}

static void decode(const Ovd__Outcome *outcome, struct ovd_result *result)
{
    text_copy(result->served_by, sizeof result->served_by, outcome->served_by);
    text_copy(result->reason, sizeof result->reason, outcome->reason);
    text_copy(result->detail, sizeof result->detail, outcome->detail);
    text_copy(result->rule, sizeof result->rule, outcome->rule);
    text_copy(result->denial, sizeof result->denial, outcome->denial);
    text_copy(result->device, sizeof result->device, outcome->device);
    result->kernel_us = outcome->kernel_us;
}

int run_with_only(ovd_client *client, const struct ovd_request *request, const char *only,
                  int timeout_ms, struct ovd_result *result)
{
    struct encoded_run encoded;
    struct api_call api;
    int rc = api_call_begin(&api, client, timeout_ms);

    if (!rc && result)
        rc = argument_clear_result(&api, "result", result, sizeof *result);
    if (!rc)
        rc = check_request(&api, request);
    if (!rc)
        rc = encode(&api, &encoded, request);
    if (!rc && only)
        encoded.run.only = (char *)only;
    if (!rc && request->flags & OVD_RUN_SYNC_STREAM)
        rc = gpu_await_stream(&api, request->stream);
    if (!rc)
        rc = connector_perform(&api, attempt, &encoded);
    if (rc)
        return api_call_end(&api, rc);
    if (result)
        decode(encoded.args.reply->outcome, result);
    frame_free(encoded.args.reply);
    return 0;
}

int ovd_run(ovd_client *client, const struct ovd_request *request, int timeout_ms,
            struct ovd_result *result)
{
    return run_with_only(client, request, NULL, timeout_ms, result);
}
