#include "client/lib/lease/addresses.h"

#include <inttypes.h>

int addresses_allocate(struct api_call *api, const struct ovd_call *call, int tensor,
                       uint64_t bytes, void **address)
{
    const char *name = tensor == OVD_WORKSPACE ? "the workspace" : call->tensors[tensor].name;

    if (!call->allocate)
        return api_call_fail(api, ERR_INVALID, "call.allocate is NULL, and %s needs it", name);
    *address = call->allocate(call->context, tensor, bytes);
    if (!*address && bytes)
        return api_call_fail(api, ERR_MEMORY, "no memory for %s: %" PRIu64 " bytes", name, bytes);
    if (tensor != OVD_WORKSPACE && (uintptr_t)*address % OVD_MAX_ALIGN)
        return api_call_fail(api, ERR_INVALID, "the memory for %s is not aligned to %d bytes", name,
                             OVD_MAX_ALIGN);
    return 0;
}

int addresses_check(struct api_call *api, const struct lease *lease, const struct ovd_call *call)
{
    for (size_t i = 0; i < call->tensor_count; i++) {
        const struct ovd_view *view = &call->tensors[i];
        uintptr_t start = (uintptr_t)view->data, end = start + lease->tensors[i].bytes;

        if (!start && start != end && (!lease->tensors[i].output || lease->tensors[i].updated))
            return api_call_fail(api, ERR_INVALID, "tensor '%s' has no data", view->name);
        for (size_t j = 0;
             start && start != end && lease->tensors[i].output && j < call->tensor_count; j++) {
            uintptr_t other = (uintptr_t)call->tensors[j].data, bytes = lease->tensors[j].bytes;

            if (j != i && other && bytes && other < end && start < other + bytes &&
                (int)j != lease_replaced(lease, (int)i))
                return api_call_fail(api, ERR_INVALID, "output '%s' overlaps '%s'", view->name,
                                     call->tensors[j].name);
        }
    }
    return 0;
}

int addresses_gather(struct api_call *api, const struct lease *lease, const struct ovd_call *call,
                     void **addresses)
{
    int rc = 0;

    for (size_t i = 0; !rc && i < call->tensor_count; i++) {
        const struct lease_tensor *tensor = &lease->tensors[i];

        addresses[i] = call->tensors[i].data;
        if (!addresses[i] && tensor->output && (tensor->bytes || call->allocate))
            rc = addresses_allocate(api, call, (int)i, tensor->bytes, &addresses[i]);
    }
    return rc;
}
