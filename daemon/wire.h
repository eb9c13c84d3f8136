/* The daemon's structures as parts of messages. Results borrow from their arguments. */
#pragma once

#include "daemon/registry/registry.h"
#include "kernels/shape.h"
#include "ovd.pb-c.h"

struct wire_shape {
    Ovd__Attribute attributes[OP_MAX_ATTRS];
    Ovd__Attribute *list[OP_MAX_ATTRS];
};

/* Leaves out what is SHAPE_ANY, and gives the count. */
size_t wire_shape(struct wire_shape *out, const struct shape *shape);

/* Compares by name, so that a stored pattern outlives changes to an op's table. */
bool wire_pattern_matches(Ovd__Attribute *const *pattern, size_t count, const struct shape *shape);

/* Sanitizes err->message in place. */
Ovd__Error wire_error(struct error *err);

Ovd__Override wire_override(const struct override *override);

struct wire_overrides {
    Ovd__Overrides message;
    Ovd__Override overrides[REGISTRY_MAX_OVERRIDES];
    Ovd__Override *list[REGISTRY_MAX_OVERRIDES];
};

Ovd__Overrides *wire_overrides(struct wire_overrides *out, const struct registry *registry);
