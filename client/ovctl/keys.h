/* An op and its KEY=VALUE words from the command line. A mistake in them is wrong usage. */
#pragma once

#include "client/ovctl/cli.h"
#include "kernels/shape.h"

/* The arguments are OP KEY=VALUE... Gives a checked call of that shape. */
int keys_example(const struct cli *cli, struct call *call, struct error *err);

/* The same arguments, which may name only scalars. Gives a call with no tensors yet. */
int keys_scalars(const struct cli *cli, struct call *call, struct error *err);
