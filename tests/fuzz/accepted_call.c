#include "tests/fuzz/accepted_call.h"

#include "kernels/contract/resize.h"
#include "kernels/contract/shape.h"
#include "kernels/launch/host_launch.h"

/* Calls beyond these are not run, so that an input takes a millisecond at most. */
#define RUN_MAX_ELEMENTS 1024
#define RUN_MAX_SPAN_BYTES 65536

__int128 accepted_call_end(const struct call *call, int index)
{
    const struct ovd_operand *operand = &call->problem.operands[index];
    __int128 last = 0;

    if (!operand->dtype)
        return call->places[index].offset;
    for (int d = 0; d < operand->layout.rank; d++) {
        assert(operand->layout.size[d] >= 0 && operand->layout.stride[d] >= 0);
        if (operand->layout.size[d] == 0)
            return call->places[index].offset;
        last += (__int128)(operand->layout.size[d] - 1) * operand->layout.stride[d];
    }
    return call->places[index].offset + (last + 1) * ovd_dtype_bytes(operand->dtype);
}

static size_t span_bytes(const struct call *call, int index)
{
    return (size_t)(accepted_call_end(call, index) - call->places[index].offset);
}

static void check_outputs_stand_apart(const struct call *call)
{
    for (int out = 0; out < call->op->operand_count; out++) {
        for (int other = 0; call->op->operands[out].output && other < call->op->operand_count;
             other++) {
            const struct place *a = &call->places[out], *b = &call->places[other];
            if (other == out || a->buffer != b->buffer || !span_bytes(call, out) ||
                !span_bytes(call, other))
                continue;
            if (call->problem.operands[out].in_place == other + 1)
                assert(a->offset == b->offset && span_bytes(call, out) == span_bytes(call, other));
            else
                assert(accepted_call_end(call, out) <= b->offset ||
                       accepted_call_end(call, other) <= a->offset);
        }
    }
}

/* Denials and ovctl name a class by its text, so the text must give the same class back. */
static void check_shape(const struct call *call)
{
    struct shape shape = shape_of(call), class = shape_class(&shape), parsed;
    int tokens = call->op->token_attr(shape.values);
    char text[SHAPE_TEXT_BYTES];
    struct error err;
    int rc = shape_pattern_text(call->op, shape_format(&class, text), &parsed, &err);

    assert(!rc);
    for (int i = 0; i < call->op->attr_count; i++)
        assert(shape.values[i] >= 0 && parsed.values[i] == class.values[i]);
    assert(class.values[tokens] >= shape.values[tokens]);
}

/* A trial does this to whatever call a client sent, in the supervisor. */
static void check_resizing(const struct call *call)
{
    struct shape shape = shape_of(call), class = shape_class(&shape);
    int64_t most = class.values[call->op->token_attr(shape.values)];
    struct call resized;

    if (resize_call(call, most, &resized))
        check_outputs_stand_apart(&resized);
    if (resize_call(call, most / 2 + 1, &resized))
        check_outputs_stand_apart(&resized);
}

/* A size of zero must not hide the others, which a kernel may loop over. */
static bool is_small(const struct call *call)
{
    for (int i = 0; i < call->op->operand_count; i++) {
        const struct ovd_layout *layout = &call->problem.operands[i].layout;
        int64_t elements = 1;

        for (int d = 0; d < layout->rank; d++)
            elements *= layout->size[d] ? layout->size[d] : 1;
        if (elements > RUN_MAX_ELEMENTS || span_bytes(call, i) > RUN_MAX_SPAN_BYTES)
            return false;
    }
    return true;
}

/* Each tensor gets memory of exactly its span, so ASan sees a step outside any of them. */
static void run_reference(const struct call *call, const struct ovd_plan *plan, struct bytes values)
{
    ovd_host_kernel *kernels[OVD_MAX_LAUNCHES];
    uint8_t *owned[OVD_MAX_OPERANDS] = {0};
    struct plan_memory memory = {.workspace = alloc_zeroed((size_t)plan->workspace_bytes, 1)};
    struct error err;
    int rc = host_launch_prepare(NULL, call->op, plan, kernels, &err);

    assert(!rc);
    for (int i = 0; i < call->op->operand_count; i++) {
        size_t size = span_bytes(call, i);
        if (!call->problem.operands[i].dtype)
            continue;
        memory.operands[i] = owned[i] = alloc_zeroed(size, 1);
        for (size_t at = 0; values.size && at < size; at += values.size)
            memcpy(owned[i] + at, values.data, size - at < values.size ? size - at : values.size);
    }
    call_share_addresses(&call->problem, memory.operands);
    host_launch(plan, kernels, &call->problem, &memory);
    for (int i = 0; i < call->op->operand_count; i++)
        free(owned[i]);
    free(memory.workspace);
}

void accepted_call_check(const struct call *call, struct bytes values)
{
    struct ovd_plan plan = {0};
    struct call again = *call;
    struct error err;
    int rc = call_check(&again, &err);

    assert(!rc);
    check_outputs_stand_apart(call);
    check_shape(call);
    check_resizing(call);
    call->op->reference[BACKEND_HOST].plan(&call->problem, &(struct ovd_target){0}, &plan);
    assert(!*plan.declined);
    if (is_small(call))
        run_reference(call, &plan, values);
}
