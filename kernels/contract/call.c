#include "kernels/contract/call.h"

#include <assert.h>
#include <inttypes.h>

#include "base/text.h"
#include "kernels/contract/dtype.h"
#include "kernels/contract/layout.h"

#define MAX_OFFSET_BYTES (UINT64_C(1) << 60)

void call_init(struct call *call, const struct op *op)
{
    assert(op->operand_count <= OVD_MAX_OPERANDS && op->scalar_count <= OVD_MAX_SCALARS);
    memset(call, 0, sizeof *call);
    call->op = op;
    for (int i = 0; i < op->operand_count; i++) {
        struct ovd_operand *operand = &call->problem.operands[i];
        text_copy(operand->name, sizeof operand->name, op->operands[i].name);
        operand->index = i;
        call->places[i].buffer = (uint64_t)i;
    }
    for (int i = 0; i < op->scalar_count; i++) {
        struct ovd_parameter *scalar = &call->problem.scalars[i];
        text_copy(scalar->name, sizeof scalar->name, op->scalars[i].name);
        scalar->value = op->scalars[i].fallback;
    }
}

void call_from_problem(struct call *call, const struct op *op, const struct ovd_problem *problem)
{
    call_init(call, op);
    call->problem = *problem;
    for (int i = 0; i < op->operand_count; i++)
        call->places[i].offset = (uint64_t)problem->operands[i].align % OVD_MAX_ALIGN;
    for (int i = 0; i < op->operand_count; i++) {
        if (problem->operands[i].in_place && op->operands[i].may_replace)
            call_put_in_place(call, i);
    }
}

int call_set_tensor(struct call *call, const char *name, int dtype, const struct ovd_layout *layout,
                    struct place place, struct error *err)
{
    const struct op *op = call->op;
    int index = op_operand_index(op, name);

    if (index < 0) {
        char known[160] = "";
        for (int i = 0; i < op->operand_count; i++)
            text_append_item(known, sizeof known, op->operands[i].name);
        return error_set(err, ERR_INVALID, "%s has no tensor '%.80s': expected %s", op->name, name,
                         known);
    }

    struct ovd_operand *operand = &call->problem.operands[index];
    if (operand->dtype)
        return error_set(err, ERR_INVALID, "tensor '%s' is given twice", name);
    if (!dtype_valid(dtype))
        return error_set(err, ERR_INVALID, "tensor '%s' has the unknown dtype %d", name, dtype);
    operand->dtype = dtype;
    operand->layout = *layout;
    call->places[index] = place;
    return 0;
}

int call_set_scalar(struct call *call, const char *name, double value, struct error *err)
{
    const struct op *op = call->op;
    int index = op_scalar_index(op, name);

    if (index < 0) {
        char known[160] = "";
        for (int i = 0; i < op->scalar_count; i++)
            text_append_item(known, sizeof known, op->scalars[i].name);
        return error_set(err, ERR_INVALID, "%s has no scalar '%.80s': expected %s", op->name, name,
                         known);
    }
    call->problem.scalars[index].value = value;
    return 0;
}

int call_set_same_as(struct call *call, const char *name, const char *other, struct error *err)
{
    int index = op_operand_index(call->op, name), source = op_operand_index(call->op, other);

    assert(index >= 0);
    if (source < 0 || !call->problem.operands[source].dtype)
        return error_set(err, ERR_INVALID,
                         "tensor '%s' is the same as '%.80s', which the call does not have", name,
                         other);
    call->places[index] = call->places[source];
    return 0;
}

uint64_t call_operand_bytes(const struct ovd_operand *operand)
{
    if (!operand->dtype)
        return 0;
    return (uint64_t)layout_span(&operand->layout) * (uint64_t)ovd_dtype_bytes(operand->dtype);
}

uint64_t call_total_bytes(const struct ovd_problem *problem)
{
    uint64_t bytes = 0;

    for (int i = 0; i < OVD_MAX_OPERANDS; i++)
        bytes += call_operand_bytes(&problem->operands[i]);
    return bytes;
}

static int check_operand(struct call *call, int index, struct error *err)
{
    const struct op_operand *spec = &call->op->operands[index];
    struct ovd_operand *operand = &call->problem.operands[index];
    uint64_t offset = call->places[index].offset;
    char dtypes[DTYPE_SET_TEXT_BYTES];

    if (!operand->dtype)
        return spec->optional ? 0 : error_set(err, ERR_INVALID, "is missing");
    if (!(spec->dtypes & DTYPE_BIT(operand->dtype)))
        return error_set(err, ERR_INVALID, "is %s: expected %s", dtype_name(operand->dtype),
                         dtype_format_set(spec->dtypes, dtypes));

    int rc = layout_check(&operand->layout, err);
    if (rc)
        return rc;
    if (offset > MAX_OFFSET_BYTES || offset % (uint64_t)ovd_dtype_bytes(operand->dtype))
        return error_set(err, ERR_INVALID,
                         "has offset %" PRIu64 ": expected a multiple of %d inside its buffer",
                         offset, ovd_dtype_bytes(operand->dtype));
    if (spec->output && !layout_is_unique(&operand->layout))
        return error_set(err, ERR_INVALID, "is an output, but its strides make elements overlap");
    operand->align = INT64_C(1) << __builtin_ctzll(offset | OVD_MAX_ALIGN);
    return 0;
}

static bool overlap(const struct call *call, int a, int b)
{
    const struct place *first = &call->places[a], *second = &call->places[b];
    uint64_t first_bytes = call_operand_bytes(&call->problem.operands[a]);
    uint64_t second_bytes = call_operand_bytes(&call->problem.operands[b]);

    return first->buffer == second->buffer && first_bytes && second_bytes &&
           first->offset < second->offset + second_bytes &&
           second->offset < first->offset + first_bytes;
}

static bool same_tensor(const struct call *call, int a, int b)
{
    const struct ovd_operand *first = &call->problem.operands[a];
    const struct ovd_operand *second = &call->problem.operands[b];

    return call->places[a].offset == call->places[b].offset && first->dtype == second->dtype &&
           memcmp(&first->layout, &second->layout, sizeof first->layout) == 0;
}

/*
 * An output may overlap only the input that it replaces, which is then backed up. Otherwise a retry
 * after a failed launch could find its inputs overwritten.
 */
static int check_overlaps(struct call *call, int out, struct error *err)
{
    const struct op_operand *specs = call->op->operands;

    for (int other = 0; other < call->op->operand_count; other++) {
        if (other == out || !overlap(call, out, other))
            continue;

        bool replaces =
            specs[out].may_replace && strcmp(specs[out].may_replace, specs[other].name) == 0;
        if (!replaces || !same_tensor(call, out, other))
            return error_set(err, ERR_INVALID, "output '%s' overlaps '%s' in their buffer%s",
                             specs[out].name, specs[other].name,
                             replaces ? ": in place, it needs the same address, dtype and layout"
                                      : "");
        call->problem.operands[out].in_place = other + 1;
    }
    return 0;
}

int call_check(struct call *call, struct error *err)
{
    const struct op *op = call->op;

    for (int i = 0; i < op->operand_count; i++) {
        int rc = check_operand(call, i, err);
        if (rc)
            return error_set(err, rc, "tensor '%s' %s", op->operands[i].name, err->message);
    }
    for (int i = 0; i < op->operand_count; i++) {
        call->problem.operands[i].in_place = 0;
        if (op->operands[i].output && check_overlaps(call, i, err))
            return ERR_INVALID;
    }
    return op->check(&call->problem, err);
}

int call_replaced_by(const struct ovd_problem *problem, int index)
{
    int output = OVD_MAX_OPERANDS - 1;

    while (output >= 0 && problem->operands[output].in_place != index + 1)
        output--;
    return output;
}

void call_share_addresses(const struct ovd_problem *problem, void **addresses)
{
    for (int i = 0; i < OVD_MAX_OPERANDS; i++) {
        if (problem->operands[i].in_place)
            addresses[problem->operands[i].in_place - 1] = addresses[i];
    }
}

int call_check_reach(const struct call *call, int index, uint64_t buffer_bytes, struct error *err)
{
    uint64_t end = call->places[index].offset + call_operand_bytes(&call->problem.operands[index]);

    if (end > buffer_bytes)
        return error_set(err, ERR_INVALID,
                         "tensor '%s' reaches outside its buffer: it ends at byte %" PRIu64
                         " of %" PRIu64,
                         call->op->operands[index].name, end, buffer_bytes);
    return 0;
}

int call_mismatch(const struct ovd_operand *operand, const struct ovd_operand *other,
                  const char *expected, struct error *err)
{
    char sizes[LAYOUT_TEXT_BYTES], other_sizes[LAYOUT_TEXT_BYTES];

    return error_set(err, ERR_INVALID, "tensor '%s' is %s %s, and %s is %s %s: expected %s",
                     operand->name, dtype_name(operand->dtype),
                     layout_format(&operand->layout, sizes), other->name, dtype_name(other->dtype),
                     layout_format(&other->layout, other_sizes), expected);
}

void call_put_in_place(struct call *call, int output)
{
    int input = op_operand_index(call->op, call->op->operands[output].may_replace);

    call->problem.operands[output].layout = call->problem.operands[input].layout;
    call->problem.operands[output].in_place = input + 1;
    call->places[output] = call->places[input];
}

int call_misalign(struct call *call, int index, const char *key, int64_t align, struct error *err)
{
    int dtype = call->problem.operands[index].dtype;

    if (align < ovd_dtype_bytes(dtype))
        return error_set(err, ERR_INVALID, "%s: %d is less than one %s element", key, (int)align,
                         dtype_name(dtype));
    call->places[index].offset = (uint64_t)align % OVD_MAX_ALIGN;
    return 0;
}
