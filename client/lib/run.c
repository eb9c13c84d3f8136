/* ovd_run: the caller's structs to a request, and the reply to a result. */
#include "client/lib/run.h"

#include "base/text.h"
#include "client/lib/argument.h"
#include "client/lib/buffer.h"
#include "client/lib/exchange.h"
#include "client/lib/gpu.h"

#define RUN_MAX_TENSORS EXCHANGE_MAX_BUFFERS
#define RUN_MAX_SCALARS 32
#define RUN_KNOWN_FLAGS (OVD_RUN_WAIT | OVD_RUN_REFERENCE | OVD_RUN_SYNC_STREAM | OVD_RUN_GPU_CLOCK)

/* Points into the caller's request. It lives on the stack, to keep allocation off the hot path. */
struct encoding {
    const struct ovd_request *source;
    Ovd__Request request;
    Ovd__Run run;
    Ovd__Tensor tensors[RUN_MAX_TENSORS], *tensor_list[RUN_MAX_TENSORS];
    Ovd__Scalar scalars[RUN_MAX_SCALARS], *scalar_list[RUN_MAX_SCALARS];
    struct exchange_buffers buffers;
    struct exchange_terms terms;
};

static int check_request(struct task *task, const struct ovd_request *request)
{
    int rc = argument_check_struct(task, "request", request, sizeof *request, sizeof *request);

    if (!rc)
        rc = argument_check_flags(task, "request", request->flags, RUN_KNOWN_FLAGS);
    if (rc)
        return rc;
    if (!request->op)
        return task_fail(task, ERR_INVALID, "request.op is NULL");
    rc = argument_check_array(task, "request.tensors", request->tensors, request->tensor_count,
                              RUN_MAX_TENSORS);
    if (rc)
        return rc;
    return argument_check_array(task, "request.scalars", request->scalars, request->scalar_count,
                                RUN_MAX_SCALARS);
}

/* Checks only what encoding needs. The daemon knows the ops, and checks the rest. */
static int encode_tensor(struct task *task, struct encoding *encoding, size_t index)
{
    const struct ovd_tensor *from = &encoding->source->tensors[index];
    Ovd__Tensor *to = &encoding->tensors[index];

    if (!from->name)
        return task_fail(task, ERR_INVALID, "tensor %zu has no name", index);
    if (!from->buffer)
        return task_fail(task, ERR_INVALID, "tensor '%s' has no buffer", from->name);
    if (from->buffer->client != task->client)
        return task_fail(task, ERR_INVALID, "tensor '%s' is in another client's buffer",
                         from->name);
    if (argument_check_sizes(task, from->name, from->rank, from->sizes))
        return ERR_INVALID;

    *to = (Ovd__Tensor)OVD__TENSOR__INIT;
    to->name = (char *)from->name;
    to->offset = from->offset;
    to->dtype = (Ovd__Dtype)from->dtype;
    to->n_sizes = (size_t)from->rank;
    to->sizes = (int64_t *)from->sizes;
    to->n_strides = from->strides ? (size_t)from->rank : 0;
    to->strides = (int64_t *)from->strides;
    encoding->tensor_list[index] = to;
    encoding->buffers.serials[index] = from->buffer->serial;
    return 0;
}

static int encode_scalar(struct task *task, struct encoding *encoding, size_t index)
{
    const struct ovd_scalar *from = &encoding->source->scalars[index];
    Ovd__Scalar *to = &encoding->scalars[index];

    if (!from->name)
        return task_fail(task, ERR_INVALID, "scalar %zu has no name", index);
    *to = (Ovd__Scalar)OVD__SCALAR__INIT;
    to->name = (char *)from->name;
    to->value = from->value;
    encoding->scalar_list[index] = to;
    return 0;
}

static int encode(struct task *task, struct encoding *encoding, const struct ovd_request *source)
{
    Ovd__Run *run = &encoding->run;
    int rc = 0;

    encoding->source = source;
    encoding->buffers.count = source->tensor_count;
    for (size_t i = 0; !rc && i < source->tensor_count; i++)
        rc = encode_tensor(task, encoding, i);
    for (size_t i = 0; !rc && i < source->scalar_count; i++)
        rc = encode_scalar(task, encoding, i);

    *run = (Ovd__Run)OVD__RUN__INIT;
    run->op = (char *)source->op;
    run->n_tensors = source->tensor_count;
    run->tensors = encoding->tensor_list;
    run->n_scalars = source->scalar_count;
    run->scalars = encoding->scalar_list;
    if (source->device)
        run->device = (char *)source->device;
    run->wait = !!(source->flags & OVD_RUN_WAIT);
    run->reference = !!(source->flags & OVD_RUN_REFERENCE);
    run->gpu_clock = !!(source->flags & OVD_RUN_GPU_CLOCK);

    encoding->request = (Ovd__Request)OVD__REQUEST__INIT;
    encoding->request.body_case = OVD__REQUEST__BODY_RUN;
    encoding->request.run = run;
    encoding->terms = (struct exchange_terms){
        .request = &encoding->request, .request_fd = -1, .buffers = &encoding->buffers};
    return rc;
}

static int attempt(struct task *task, struct connection *connection, void *context)
{
    struct encoding *encoding = context;
    const struct ovd_request *source = encoding->source;
    int rc = exchange_settle(task, &encoding->buffers);

    for (size_t i = 0; !rc && i < source->tensor_count; i++)
        rc = buffer_identify(task, connection, source->tensors[i].buffer,
                             &encoding->tensors[i].buffer);
    return rc ? rc : exchange_perform(task, connection, &encoding->terms);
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
    struct encoding encoding;
    struct task task;
    int rc = task_begin(&task, client, timeout_ms);

    if (!rc && result)
        rc = argument_clear_result(&task, "result", result, sizeof *result);
    if (!rc)
        rc = check_request(&task, request);
    if (!rc)
        rc = encode(&task, &encoding, request);
    if (!rc && only)
        encoding.run.only = (char *)only;
    if (!rc && request->flags & OVD_RUN_SYNC_STREAM)
        rc = gpu_await_stream(&task, request->stream);
    if (!rc)
        rc = client_perform(&task, attempt, &encoding);
    if (rc)
        return task_end(&task, rc);
    if (result)
        decode(encoding.terms.reply->outcome, result);
    frame_free(encoding.terms.reply);
    return 0;
}

int ovd_run(ovd_client *client, const struct ovd_request *request, int timeout_ms,
            struct ovd_result *result)
{
    return run_with_only(client, request, NULL, timeout_ms, result);
}
