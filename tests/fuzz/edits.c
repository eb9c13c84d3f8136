#include "tests/fuzz/edits.h"

#include <math.h>

#include "base/array.h"

#define EDIT_BYTES 4

enum what {
    SIZE,
    EVERY_LIKE_SIZE,
    STRIDE,
    OFFSET,
    BUFFER,
    DTYPE,
    RANK,
    STRIDE_COUNT,
    SWAP_DIMENSIONS,
    SPLIT_DIMENSION,
    NAME,
    SAME_AS,
    SHARE,
    DROP,
    SCALAR,
    DEVICE,
    WHAT_COUNT,
};

/* Small numbers, neighbours of the old one, and neighbours of each power of two. */
static int64_t changed(int64_t old, uint8_t how, uint8_t by)
{
    switch (how % 4) {
    case 0:
        return by;
    case 1:
        return (int64_t)((uint64_t)old + (uint64_t)(by % 17 - 8));
    case 2:
        return (int64_t)((uint64_t)old << by % 64);
    default:
        return (int64_t)((UINT64_C(1) << by % 64) + by / 64 - 1);
    }
}

static char *some_name(const struct op *op, uint8_t by)
{
    int index = by % (op->operand_count + 1);

    return index < op->operand_count ? (char *)op->operands[index].name : "unknown";
}

/* Tensors whose sizes must agree go on doing so. */
static void change_every_size(Ovd__Run *run, int64_t old, int64_t new)
{
    for (size_t i = 0; i < run->n_tensors; i++) {
        for (int d = 0; d < OVD_MAX_RANK; d++) {
            if (run->tensors[i]->sizes[d] == old)
                run->tensors[i]->sizes[d] = new;
        }
    }
}

static void swap(int64_t *values, int first, int second)
{
    int64_t kept = values[first];

    values[first] = values[second];
    values[second] = kept;
}

/* Gives each tensor that starts with `size` one more leading dimension, of `outer`. */
static void split_leading(Ovd__Run *run, int64_t size, int64_t outer)
{
    for (size_t i = 0; i < run->n_tensors; i++) {
        Ovd__Tensor *tensor = run->tensors[i];
        if (tensor->sizes[0] != size || tensor->n_sizes >= OVD_MAX_RANK)
            continue;
        memmove(tensor->sizes + 1, tensor->sizes, tensor->n_sizes * sizeof(int64_t));
        memmove(tensor->strides + 1, tensor->strides, tensor->n_sizes * sizeof(int64_t));
        tensor->sizes[0] = outer;
        tensor->sizes[1] = size / outer;
        tensor->strides[0] = (int64_t)((uint64_t)tensor->strides[1] * (uint64_t)tensor->sizes[1]);
        tensor->n_strides = ++tensor->n_sizes;
    }
}

static void change_scalar(Ovd__Run *run, uint8_t how, uint8_t by)
{
    static const double VALUES[] = {0, -0.0, 1, -1, 0.5, 2, 1e-320, 1e300, INFINITY, NAN};

    if (run->n_scalars == 0)
        return;

    Ovd__Scalar *scalar = run->scalars[how % run->n_scalars];
    if (by == UINT8_MAX)
        scalar->name = "unknown";
    scalar->value = VALUES[by % ARRAY_COUNT(VALUES)];
}

static void apply(const struct op *op, Ovd__Run *run, const uint8_t edit[EDIT_BYTES])
{
    static char *const DEVICES[] = {"", "0", "1", "2", "host0", "HOST1", "-1"};
    size_t index = edit[1] % run->n_tensors;
    Ovd__Tensor *tensor = run->tensors[index];
    bool has_rank = tensor->n_sizes >= 1 && tensor->n_sizes <= OVD_MAX_RANK;
    int dim = edit[1] / 32 % (has_rank ? (int)tensor->n_sizes : OVD_MAX_RANK);
    uint8_t how = edit[2], by = edit[3];

    switch (edit[0] % WHAT_COUNT) {
    case SIZE:
        tensor->sizes[dim] = changed(tensor->sizes[dim], how, by);
        break;
    case EVERY_LIKE_SIZE:
        change_every_size(run, tensor->sizes[dim], changed(tensor->sizes[dim], how, by));
        break;
    case STRIDE:
        tensor->strides[dim] = changed(tensor->strides[dim], how, by);
        break;
    case OFFSET:
        tensor->offset = (uint64_t)changed((int64_t)tensor->offset, how, by);
        break;
    case BUFFER:
        tensor->buffer = by % (EDITS_BUFFER_COUNT + 2);
        break;
    case DTYPE:
        tensor->dtype = (Ovd__Dtype)changed(tensor->dtype, how, by);
        break;
    case RANK:
        tensor->n_sizes = tensor->n_strides = by % (OVD_MAX_RANK + 2);
        break;
    case STRIDE_COUNT:
        tensor->n_strides = how % 2 ? by % (OVD_MAX_RANK + 2) : 0;
        break;
    case SWAP_DIMENSIONS:
        swap(tensor->strides, dim, by % OVD_MAX_RANK);
        if (how % 2)
            swap(tensor->sizes, dim, by % OVD_MAX_RANK);
        break;
    case SPLIT_DIMENSION:
        split_leading(run, tensor->sizes[0], by % 4 + 1);
        break;
    case NAME:
        tensor->name = some_name(op, by);
        break;
    case SAME_AS:
        tensor->same_as = some_name(op, by);
        break;
    case SHARE:
        tensor->buffer = run->tensors[by % run->n_tensors]->buffer;
        tensor->offset = run->tensors[by % run->n_tensors]->offset + how;
        break;
    case DROP:
        run->tensors[index] = run->tensors[--run->n_tensors];
        break;
    case SCALAR:
        change_scalar(run, how, by);
        break;
    default:
        run->device = DEVICES[by % ARRAY_COUNT(DEVICES)];
    }
}

void edits_apply(struct proto_call *call, struct bytes edits)
{
    const struct op *op;
    struct error err;
    int rc = op_find(call->message.op, &op, &err);

    assert(!rc);
    for (size_t at = 0; at + EDIT_BYTES <= edits.size && call->message.n_tensors; at += EDIT_BYTES)
        apply(op, &call->message, edits.data + at);
}
