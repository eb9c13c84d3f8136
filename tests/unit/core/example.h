#pragma once

#include "kernels/contract/shape.h"
#include "kernels/ops/rms_norm/rms_norm.h"
#include "unit.h"

static inline struct call example_of(const struct op *op, const char *keys)
{
    struct call call;
    struct error err;

    if (shape_example_text(op, keys, &call, &err))
        fail_msg("%s: %s", keys, err.message);
    return call;
}

static inline struct call example(const char *keys)
{
    return example_of(&rms_norm_op, keys);
}

static inline struct shape example_shape(const char *keys)
{
    struct call call = example(keys);

    return shape_of(&call);
}
