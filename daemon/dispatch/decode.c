#include "daemon/dispatch/decode.h"

#include "kernels/contract/layout.h"

static int decode_layout(const Ovd__Tensor *tensor, struct ovd_layout *layout, struct error *err)
{
    long long sizes[OVD_MAX_RANK];

    if (tensor->n_sizes < 1 || tensor->n_sizes > OVD_MAX_RANK)
        return error_set(err, ERR_INVALID, "it has %zu dimensions: expected 1 to %d",
                         tensor->n_sizes, OVD_MAX_RANK);
    if (tensor->n_strides && tensor->n_strides != tensor->n_sizes)
        return error_set(err, ERR_INVALID, "it has %zu sizes but %zu strides", tensor->n_sizes,
                         tensor->n_strides);
    for (size_t i = 0; i < tensor->n_sizes; i++)
        sizes[i] = tensor->sizes[i];
    *layout = layout_contiguous((long long)tensor->n_sizes, sizes);
    for (size_t i = 0; i < tensor->n_strides; i++)
        layout->stride[i] = tensor->strides[i];
    return 0;
}

static int decode_tensor(struct buffer **slots, const Ovd__Tensor *tensor, struct decoded_run *run,
                         struct error *err)
{
    struct ovd_layout layout;
    struct buffer *buffer = NULL;
    int rc = decode_layout(tensor, &layout, err);

    if (!rc && slots)
        rc = buffer_get(slots, tensor->buffer, &buffer, err);
    if (rc)
        return error_set(err, rc, "tensor '%.80s': %s", tensor->name, err->message);

    int index = op_operand_index(run->call.op, tensor->name);
    struct place place = buffer ? (struct place){buffer->identity, tensor->offset}
                                : (struct place){(uint64_t)index, tensor->offset % OVD_MAX_ALIGN};
    rc = call_set_tensor(&run->call, tensor->name, tensor->dtype, &layout, place, err);
    if (rc)
        buffer_put(buffer);
    else
        run->buffers[index] = buffer;
    return rc;
}

static int check_buffers(struct decoded_run *run, struct error *err)
{
    for (int i = 0; i < run->call.op->operand_count; i++) {
        const struct buffer *buffer = run->buffers[i];
        if (!buffer)
            continue;
        if (call_check_reach(&run->call, i, buffer->memory.size, err))
            return ERR_INVALID;
        if (!run->device)
            run->device = buffer->device;
        if (buffer->device && buffer->device != run->device)
            return error_set(err, ERR_INVALID, "tensor '%s' is on %s, but the op would run on %s",
                             run->call.op->operands[i].name, buffer->device->name,
                             run->device->name);
    }
    return 0;
}

/* With NULL `slots`, each tensor is taken to have memory of its own, unless it gives `same_as`. */
int decode_run(const struct machine *machine, struct buffer **slots, const Ovd__Run *message,
               struct decoded_run *run, struct error *err)
{
    const struct op *op;
    int rc = op_find(message->op, &op, err);

    if (rc)
        return rc;
    call_init(&run->call, op);
    memset(run->buffers, 0, sizeof run->buffers);
    run->device = NULL;
    if (*message->device)
        rc = machine_find_device(machine, message->device, &run->device, err);
    for (size_t i = 0; !rc && i < message->n_tensors; i++)
        rc = decode_tensor(slots, message->tensors[i], run, err);
    for (size_t i = 0; !rc && !slots && i < message->n_tensors; i++) {
        const Ovd__Tensor *tensor = message->tensors[i];
        if (*tensor->same_as)
            rc = call_set_same_as(&run->call, tensor->name, tensor->same_as, err);
    }
    for (size_t i = 0; !rc && i < message->n_scalars; i++)
        rc =
            call_set_scalar(&run->call, message->scalars[i]->name, message->scalars[i]->value, err);
    if (!rc)
        rc = call_check(&run->call, err);
    if (!rc)
        rc = check_buffers(run, err);
    if (!run->device)
        run->device = &machine->devices[0];
    if (rc)
        decode_release(run);
    return rc;
}

int decode_without_buffers(const struct machine *machine, const Ovd__Run *message,
                           struct decoded_run *run, struct error *err)
{
    return decode_run(machine, NULL, message, run, err);
}

void decode_release(struct decoded_run *run)
{
    for (int i = 0; i < OVD_MAX_OPERANDS; i++)
        buffer_put(run->buffers[i]);
}
