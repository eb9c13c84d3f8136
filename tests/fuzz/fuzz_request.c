/*
 * Request validation, from shape keys to the ops' contracts. An input is three lines: an op and its
 * keys, edits to the Run message of that call, and the bytes of its tensors.
 */
#include "daemon/dispatch/decode.h"
#include "tests/fuzz/accepted_call.h"
#include "tests/fuzz/edits.h"

static struct machine machine = {.devices = {{0, 0, "host0"}, {1, 1, "host1"}}, .device_count = 2};
static struct buffer buffers[EDITS_BUFFER_COUNT], *slots[BUFFER_SLOTS];

/* One for each operand, then a second registration of the first, and one on the second device. */
int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    (void)argc;
    (void)argv;
    for (unsigned i = 0; i < EDITS_BUFFER_COUNT; i++) {
        buffers[i] = (struct buffer){.references = 1, .id = i + 1, .identity = i};
        slots[i + 1] = &buffers[i];
    }
    buffers[EDITS_BUFFER_COUNT - 2].identity = buffers[0].identity;
    buffers[EDITS_BUFFER_COUNT - 1].device = &machine.devices[1];
    return 0;
}

/* Each buffer just holds its tensor, so that most edits move something over an edge. */
static void place_in_buffers(const struct call *call, Ovd__Run *message)
{
    for (int i = 0; i < EDITS_BUFFER_COUNT; i++)
        buffers[i].memory.size = UINT64_C(1) << 44;
    for (size_t i = 0; i < message->n_tensors; i++) {
        Ovd__Tensor *tensor = message->tensors[i];
        int index = op_operand_index(call->op, tensor->name);
        struct buffer *buffer = &buffers[call->places[index].buffer];

        tensor->buffer = buffer->id;
        buffer->memory.size = (uint64_t)accepted_call_end(call, index);
    }
}

/* The keys' own call must come through the wire unchanged, as a repro depends on that. */
static void check_round_trip(const struct call *call, const Ovd__Run *message)
{
    struct decoded_run run;
    struct error err;
    int rc = decode_run(&machine, slots, message, &run, &err);

    assert(!rc);
    struct shape sent = shape_of(call), got = shape_of(&run.call);
    assert(memcmp(sent.values, got.values, sizeof got.values) == 0);
    decode_release(&run);
}

static void check_with_buffers(const Ovd__Run *message, struct bytes values)
{
    struct decoded_run run;
    struct error err;
    int rc = decode_run(&machine, slots, message, &run, &err);

    if (rc) {
        fuzz_check_refusal(rc, &err, "");
        return;
    }
    for (int i = 0; i < run.call.op->operand_count; i++) {
        const struct buffer *buffer = run.buffers[i];
        assert(!buffer == !run.call.problem.operands[i].dtype);
        if (!buffer)
            continue;
        assert(accepted_call_end(&run.call, i) <= buffer->memory.size);
        assert(run.call.places[i].buffer == buffer->identity);
        assert(!buffer->device || buffer->device == run.device);
    }
    accepted_call_check(&run.call, values);
    decode_release(&run);
}

/* As a lease or a fault report has it. No buffer bounds the sizes, so they can be far larger. */
static void check_without_buffers(const Ovd__Run *message, struct bytes values)
{
    struct decoded_run run;
    struct error err;
    int rc = decode_without_buffers(&machine, message, &run, &err);

    if (rc)
        fuzz_check_refusal(rc, &err, "");
    else
        accepted_call_check(&run.call, values);
}

static int read_call(struct bytes line, struct call *call, struct error *err)
{
    char *name = fuzz_text(fuzz_take_until(&line, ' ')), *keys = fuzz_text(line);
    const struct op *op;
    int rc = op_find(name, &op, err);

    if (!rc)
        rc = shape_example_text(op, keys, call, err);
    free(name);
    free(keys);
    return rc;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct bytes rest = {data, size};
    struct proto_call wire;
    struct error err;
    struct call call;
    int rc = read_call(fuzz_take_until(&rest, '\n'), &call, &err);

    if (rc) {
        fuzz_check_refusal(rc, &err, "");
        return 0;
    }

    Ovd__Run *message = to_proto_call(&wire, call.op, &call.problem);
    place_in_buffers(&call, message);
    check_round_trip(&call, message);
    edits_apply(&wire, fuzz_take_until(&rest, '\n'));
    check_with_buffers(message, rest);
    check_without_buffers(message, rest);
    for (int i = 0; i < EDITS_BUFFER_COUNT; i++)
        assert(buffers[i].references == 1);
    return 0;
}
