/* The stores that a state folder holds. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "ovd.pb-c.h"

struct store_kind {
    const char *name; /* also the name of its folder, within the state folder */
    const ProtobufCMessageDescriptor *type;
    bool rebuildable; /* losing it lets no bad kernel run, so damage need not stop a start */
    uint64_t number;  /* stored in the database's summary, so it never changes */
};

extern const struct store_kind store_denials, store_proofs, store_faults, store_events,
    store_shapes;

/* These two return NULL if there is no such kind. */
const struct store_kind *store_kind_by_name(const char *name);
const struct store_kind *store_kind_by_number(uint64_t number);
