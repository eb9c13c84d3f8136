#include "client/lib/lease/step_history.h"

#include <stdlib.h>

struct pin *pins_find(struct pins *pins, uint64_t step)
{
    if (!pins || step > pins->last_step)
        return NULL;

    struct pin *pin = &pins->each[pins->count - 1];
    while (pin > pins->each && pin->first_step > step)
        pin--;
    return pin;
}

void pins_replace(const struct pins *pins, struct pin *pin, struct lease *lease)
{
    struct lease *old = pin->lease;

    if (!lease_has_same_kernel(old, lease))
        pin->changed_until = pins->last_step;
    pin->lease = lease_hold(lease);
    pin->generation = lease->generation;
    lease_drop(old);
}

struct pin *pins_add(struct pins **place, uint64_t step, struct lease *lease)
{
    struct pins *pins = *place ? *place : (*place = calloc(1, sizeof *pins));

    if (!pins)
        return NULL;
    pins->last_step = step;
    if (pins->count && lease_has_same_kernel(pins->each[pins->count - 1].lease, lease)) {
        pins_replace(pins, &pins->each[pins->count - 1], lease);
        return &pins->each[pins->count - 1];
    }
    if (pins->count == PINS_LIMIT) {
        lease_drop(pins->each[0].lease);
        memmove(pins->each, pins->each + 1, --pins->count * sizeof *pins->each);
    }
    pins->each[pins->count] = (struct pin){step, lease_hold(lease), lease->generation};
    return &pins->each[pins->count++];
}

void pins_destroy(struct pins *pins)
{
    for (size_t i = 0; pins && i < pins->count; i++)
        lease_drop(pins->each[i].lease);
    free(pins);
}
