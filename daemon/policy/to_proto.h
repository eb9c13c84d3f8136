/*
 * Converts the daemon's structs to protobuf messages. Nothing is allocated: a result points into
 * `out` and the other arguments, which must outlive it.
 */
#pragma once

#include "daemon/policy/policy.h"
#include "kernels/contract/shape.h"
#include "ovd.pb-c.h"

struct proto_shape {
    Ovd__Attribute attributes[OP_MAX_ATTRS];
    Ovd__Attribute *list[OP_MAX_ATTRS];
};

/* Fills out->list with the attributes that are not SHAPE_ANY. Returns their count. */
size_t to_proto_shape(struct proto_shape *out, const struct shape *shape);

struct proto_call {
    Ovd__Run message;
    Ovd__Tensor tensors[OVD_MAX_OPERANDS], *tensor_list[OVD_MAX_OPERANDS];
    int64_t sizes[OVD_MAX_OPERANDS][OVD_MAX_RANK], strides[OVD_MAX_OPERANDS][OVD_MAX_RANK];
    Ovd__Scalar scalars[OVD_MAX_SCALARS], *scalar_list[OVD_MAX_SCALARS];
};

/* Describes a call without its buffers. Each tensor's offset gives only its alignment. */
Ovd__Run *to_proto_call(struct proto_call *out, const struct op *op,
                        const struct ovd_problem *problem);

struct proto_launch {
    Ovd__Launch message;
    Ovd__Slot slots[OVD_MAX_SLOTS], *slot_list[OVD_MAX_SLOTS];
    Ovd__TensorMap tensor_maps[OVD_MAX_TENSOR_MAPS];
};

struct proto_launches {
    struct proto_launch launches[OVD_MAX_LAUNCHES];
    Ovd__Launch *list[OVD_MAX_LAUNCHES];
};

/* Fills out->list from a plan that has passed plan_check. Returns the number of launches. */
size_t to_proto_launches(struct proto_launches *out, const struct ovd_plan *plan);

Ovd__Settings to_proto_settings(const struct policy_settings *settings);

/* Sanitizes err->message in place. */
Ovd__Error to_proto_error(struct error *err);

Ovd__Override to_proto_override(const struct override *override);

struct proto_overrides {
    Ovd__Overrides message;
    Ovd__Override overrides[REGISTRY_MAX_OVERRIDES];
    Ovd__Override *list[REGISTRY_MAX_OVERRIDES];
};

Ovd__Overrides *to_proto_overrides(struct proto_overrides *out, const struct registry *registry);
