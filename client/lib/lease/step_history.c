#include "client/lib/lease/step_history.h"

#include <stdlib.h>

struct step_range *step_history_find(struct step_history *history, uint64_t step)
{
    if (!history || step > history->last_step)
        return NULL;

    struct step_range *range = &history->ranges[history->count - 1];
    while (range > history->ranges && range->first_step > step)
        range--;
    return range;
}

void step_history_replace(const struct step_history *history, struct step_range *range,
                          struct lease *lease)
{
    struct lease *old = range->lease;

    if (!lease_has_same_kernel(old, lease))
        range->changed_until = history->last_step;
    range->lease = lease_hold(lease);
    range->generation = lease->generation;
    lease_drop(old);
}

struct step_range *step_history_add(struct step_history **place, uint64_t step, struct lease *lease)
{
    struct step_history *history = *place ? *place : (*place = calloc(1, sizeof *history));

    if (!history)
        return NULL;
    history->last_step = step;
    if (history->count && lease_has_same_kernel(history->ranges[history->count - 1].lease, lease)) {
        step_history_replace(history, &history->ranges[history->count - 1], lease);
        return &history->ranges[history->count - 1];
    }
    if (history->count == STEP_HISTORY_LIMIT) {
        lease_drop(history->ranges[0].lease);
        memmove(history->ranges, history->ranges + 1, --history->count * sizeof *history->ranges);
    }
    history->ranges[history->count] =
        (struct step_range){step, lease_hold(lease), lease->generation};
    return &history->ranges[history->count++];
}

void step_history_destroy(struct step_history *history)
{
    for (size_t i = 0; history && i < history->count; i++)
        lease_drop(history->ranges[i].lease);
    free(history);
}
