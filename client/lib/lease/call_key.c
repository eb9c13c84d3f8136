#include "client/lib/lease/call_key.h"

#include "client/lib/argument.h"
#include "kernels/contract/layout.h"

static uint64_t mix(uint64_t hash, uint64_t value)
{
    return ((hash << 26 | hash >> 38) ^ value) * UINT64_C(0x9e3779b97f4a7c15);
}

/* `out` must be zeroed already. */
static int copy_name(struct api_call *api, const char *what, const char *name, char *out,
                     size_t size)
{
    if (!name)
        return api_call_fail(api, ERR_INVALID, "%s has no name", what);
    for (size_t i = 0; name[i]; i++) {
        if (i == size - 1)
            return api_call_fail(api, ERR_INVALID,
                                 "%s is named '%.80s': expected at most %zu bytes", what, name,
                                 size - 1);
        out[i] = name[i];
    }
    return 0;
}

/*
 * Returns the layout's hash. NULL strides get those of layout_contiguous, which is computed in line
 * because a call to it would be too slow.
 */
static uint64_t copy_layout(const struct ovd_view *view, struct ovd_layout *layout)
{
    const int64_t *sizes = view->sizes, *strides = view->strides;
    uint64_t hash = 0;
    int64_t dense = 1;

    layout->rank = view->rank;
    for (int i = view->rank - 1; i >= 0; i--) {
        int64_t size = sizes[i], stride = strides ? strides[i] : dense;

        layout->size[i] = size;
        layout->stride[i] = stride;
        hash = mix(hash, (uint64_t)size ^ (uint64_t)stride << 32);
        if (__builtin_mul_overflow(dense, size, &dense) || (uint64_t)dense > LAYOUT_MAX_ELEMENTS)
            dense = 0;
    }
    return hash;
}

static int add_tensor(struct api_call *api, const struct ovd_view *view, struct ovd_operand *tensor,
                      uint64_t *hash)
{
    if (copy_name(api, "a tensor", view->name, tensor->name, sizeof tensor->name) ||
        argument_check_sizes(api, view->name, view->rank, view->sizes))
        return ERR_INVALID;
    tensor->dtype = view->dtype;
    tensor->align = INT64_C(1) << __builtin_ctzll((uintptr_t)view->data | OVD_MAX_ALIGN);
    *hash = mix(*hash, copy_layout(view, &tensor->layout) ^ (uint64_t)tensor->dtype << 8 ^
                           (uint64_t)tensor->align);
    return 0;
}

/*
 * Marks tensors that share an address. The op's contract says later which of them is the output,
 * and whether it may be in place.
 */
static void note_shared_addresses(const struct ovd_call *call, struct call_key *key, uint64_t *hash)
{
    for (size_t i = 1; i < call->tensor_count; i++) {
        size_t first = 0;

        while (call->tensors[first].data != call->tensors[i].data)
            first++;
        if (first < i && call->tensors[i].data) {
            key->tensors[i].in_place = (int64_t)first + 1;
            *hash = mix(*hash, i << 8 | first);
        }
    }
}

static int add_scalar(struct api_call *api, const struct ovd_scalar *given,
                      struct ovd_parameter *scalar, uint64_t *hash)
{
    uint64_t bits;

    scalar->value = given->value;
    memcpy(&bits, &given->value, sizeof bits);
    *hash = mix(*hash, bits);
    return copy_name(api, "a scalar", given->name, scalar->name, sizeof scalar->name);
}

static size_t bytes_of(size_t tensor_count)
{
    return offsetof(struct call_key, tensors) + tensor_count * sizeof(struct ovd_operand);
}

int call_key_of_call(struct api_call *api, const struct ovd_call *call, uint64_t context,
                     struct call_key *key)
{
    uint64_t hash = context;
    int rc = argument_check_array(api, "call.tensors", call->tensors, call->tensor_count,
                                  OVD_MAX_OPERANDS);

    if (!rc)
        rc = argument_check_array(api, "call.scalars", call->scalars, call->scalar_count,
                                  OVD_MAX_SCALARS);
    if (rc)
        return rc;
    memset(key, 0, bytes_of(call->tensor_count));
    key->context = context;
    key->tensor_count = (int16_t)call->tensor_count;
    key->scalar_count = (int16_t)call->scalar_count;
    rc = copy_name(api, "the op", call->op, key->op, sizeof key->op);
    if (!rc && call->unwanted)
        rc = copy_name(api, "the unwanted override", call->unwanted, key->unwanted,
                       sizeof key->unwanted);
    for (size_t i = 0; !rc && i < call->tensor_count; i++)
        rc = add_tensor(api, &call->tensors[i], &key->tensors[i], &hash);
    for (size_t i = 0; !rc && i < call->scalar_count; i++)
        rc = add_scalar(api, &call->scalars[i], &key->scalars[i], &hash);
    note_shared_addresses(call, key, &hash);
    key->hash = mix(hash, 0);
    return rc;
}

int call_key_of_guard(struct api_call *api, const struct ovd_guard_call *call, uint64_t context,
                      struct call_key *key)
{
    memset(key, 0, sizeof *key);
    key->context = key->hash = context;
    key->purpose = CALL_KEY_FOR_GUARD;
    if (copy_name(api, "the guard", call->name, key->guard.name, sizeof key->guard.name) ||
        copy_name(api, "its identity", call->identity, key->guard.identity,
                  sizeof key->guard.identity) ||
        copy_name(api, "its shape", call->keys, key->guard.keys, sizeof key->guard.keys))
        return ERR_INVALID;
    for (size_t i = 0; i < sizeof key->guard; i++)
        key->hash = mix(key->hash, ((const unsigned char *)&key->guard)[i]);
    return 0;
}

bool call_key_equal(const struct call_key *a, const struct call_key *b)
{
    size_t bytes = a->purpose == CALL_KEY_FOR_GUARD ? bytes_of(0) + sizeof a->guard
                                                    : bytes_of((size_t)a->tensor_count);

    return memcmp(a, b, bytes) == 0;
}

/* The product may wrap around, since a key's sizes have not been checked. */
static uint64_t count_elements(const struct ovd_layout *layout)
{
    uint64_t count = 1;

    for (int i = 0; i < layout->rank; i++)
        count *= (uint64_t)layout->size[i];
    return count;
}

bool call_key_equal_but_for_layout(const struct call_key *a, const struct call_key *b)
{
    size_t first = offsetof(struct call_key, context);

    if (memcmp((const char *)a + first, (const char *)b + first, bytes_of(0) - first) != 0)
        return false;
    for (int i = 0; i < a->tensor_count; i++) {
        const struct ovd_operand *one = &a->tensors[i], *other = &b->tensors[i];

        if (strcmp(one->name, other->name) != 0 || one->dtype != other->dtype ||
            count_elements(&one->layout) != count_elements(&other->layout))
            return false;
    }
    return true;
}
