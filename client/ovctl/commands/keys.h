/* An op and its KEY=VALUE words from the command line. A mistake in them is wrong usage. */
#pragma once

#include "client/ovctl/cli.h"
#include "kernels/contract/shape.h"
#include "ovd.pb-c.h"

/* The arguments are OP KEY=VALUE... Gives a checked call of that shape. */
int keys_example(const struct cli *cli, struct call *call, struct error *err);

/* The same arguments. Gives the attributes that they name, and a call with no tensors yet. */
int keys_pattern(const struct cli *cli, struct shape *pattern, struct call *call,
                 struct error *err);

/* Whether the keys that gave `pattern` allow the shape's value of attribute `index`. */
bool keys_allow(const struct cli *cli, const struct shape *pattern, const struct shape *shape,
                int index);

/* Once that call has its tensors and has been checked: that they are as the keys said. */
int keys_check_agreement(const struct cli *cli, const struct shape *pattern,
                         const struct call *call, struct error *err);

/* A request to explain a shape, with what it points to. */
struct keys_question {
    Ovd__Explain message;
    char text[SHAPE_TEXT_BYTES], *keys[OP_MAX_ATTRS];
};

/* It borrows `device`. */
Ovd__Explain *keys_question(struct keys_question *out, const struct shape *shape,
                            const char *device);
