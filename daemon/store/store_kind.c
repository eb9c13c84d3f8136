#include "daemon/store/store_kind.h"

#include <string.h>

const struct store_kind store_denials = {"denials", &ovd__denial__descriptor, false, 1};
const struct store_kind store_proofs = {"proofs", &ovd__proof__descriptor, true, 2};
/* Not rebuildable: the only way to learn a lost fault report again is to crash another job. */
const struct store_kind store_faults = {"faults", &ovd__fault__descriptor, false, 3};
const struct store_kind store_events = {"events", &ovd__event__descriptor, true, 4};
const struct store_kind store_shapes = {"shapes", &ovd__known_shape__descriptor, true, 5};

static const struct store_kind *const KINDS[] = {&store_denials, &store_proofs, &store_faults,
                                                 &store_events,  &store_shapes, NULL};

const struct store_kind *store_kind_by_number(uint64_t number)
{
    for (size_t i = 0; KINDS[i]; i++) {
        if (KINDS[i]->number == number)
            return KINDS[i];
    }
    return NULL;
}

const struct store_kind *store_kind_by_name(const char *name)
{
    for (size_t i = 0; KINDS[i]; i++) {
        if (strcmp(KINDS[i]->name, name) == 0)
            return KINDS[i];
    }
    return NULL;
}
