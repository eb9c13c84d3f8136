/* Parses the arguments OP KEY=VALUE..., which give a shape. A mistake in them is ERR_USAGE. */
#pragma once

#include "client/ovctl/commands/op_name.h"
#include "kernels/contract/shape.h"
#include "ovd.pb-c.h"

/* Gives a checked call of that shape. */
int keys_example(const struct cli *cli, struct call *call, struct error *err);

/* Gives the attributes that the keys name, as *pattern, and a call that has no tensors yet. */
int keys_pattern(const struct cli *cli, struct shape *pattern, struct call *call,
                 struct error *err);

/* Whether the keys that gave `pattern` allow the shape's value of attribute `index`. */
bool keys_allow(const struct cli *cli, const struct shape *pattern, const struct shape *shape,
                int index);

/* Checks that the call's tensors agree with the keys. The call must have passed call_check. */
int keys_check_agreement(const struct cli *cli, const struct shape *pattern,
                         const struct call *call, struct error *err);

/* An Explain message, with the storage that it points into. */
struct keys_question {
    Ovd__Explain message;
    char op[OP_NAME_BYTES], text[SHAPE_TEXT_BYTES], *keys[OP_MAX_ATTRS];
};

/* Copies the other fields, such as the device and user, from `base`, and borrows its strings. */
Ovd__Explain *keys_question(struct keys_question *out, const struct shape *shape,
                            const Ovd__Explain *base);
