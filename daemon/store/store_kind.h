/* The stores that a state folder holds. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "ovd.pb-c.h"

struct store_kind {
    const char *name; /* of its folder, within the state folder */
    const ProtobufCMessageDescriptor *type;
    bool rebuildable; /* losing it lets no bad kernel run, so damage need not stop a start */
    uint64_t number;  /* in its database's summary */
};

extern const struct store_kind store_denials, store_proofs, store_faults, store_events,
    store_shapes;

/* NULL if there is none of that name. */
const struct store_kind *store_kind_by_name(const char *name);

/* NULL if there is none of that number. */
const struct store_kind *store_kind_by_number(uint64_t number);
