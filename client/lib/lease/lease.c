#include "client/lib/lease/lease.h"

#include <stdlib.h>

#include "base/clock.h"
#include "base/text.h"

int lease_create(struct api_call *api, const struct call_key *key,
                 const struct call_device_ops *device_ops, struct lease **lease)
{
    struct lease *fresh = calloc(1, sizeof *fresh);

    if (!fresh)
        return api_call_fail(api, ERR_MEMORY, "no memory for a lease");
    fresh->holds = 1;
    fresh->recheck_ns = CLOCK_NEVER;
    fresh->key = *key;
    fresh->device.ops = device_ops;

    int rc = device_ops->describe(&fresh->device, &api->err);
    if (rc)
        free(fresh);
    else
        *lease = fresh;
    return rc;
}

struct lease *lease_hold(struct lease *lease)
{
    atomic_fetch_add_explicit(&lease->holds, 1, memory_order_relaxed);
    return lease;
}

void lease_drop(struct lease *lease)
{
    if (!lease || atomic_fetch_sub(&lease->holds, 1) != 1)
        return;
    free(lease->notes);
    free(lease);
}

void lease_decline(struct ovd_call_result *result, const char *reason, const char *detail)
{
    result->route = OVD_DECLINED;
    *result->served_by = '\0';
    text_copy(result->reason, sizeof result->reason, reason);
    text_copy(result->detail, sizeof result->detail, detail);
}

bool lease_has_same_kernel(const struct lease *a, const struct lease *b)
{
    bool declines = a->result.route == OVD_DECLINED;

    return declines == (b->result.route == OVD_DECLINED) &&
           (declines || a == b || strcmp(a->variant, b->variant) == 0);
}

int lease_replaced(const struct lease *lease, int tensor)
{
    int input = lease->tensors[tensor].in_place ? lease->key.tensor_count - 1 : -1;

    while (input >= 0 && lease->tensors[input].index + 1 != lease->tensors[tensor].in_place)
        input--;
    return input;
}
