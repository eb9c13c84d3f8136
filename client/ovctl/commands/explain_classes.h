/* For `explain`: the shape classes that the daemon has met, of those that some keys match. */
#pragma once

#include "client/ovctl/cli.h"
#include "kernels/contract/op.h"

/*
 * The arguments are OP KEY=VALUE..., where a key that is left out matches anything. Sets the
 * answer's `classes` to what would serve each, and `classes_omitted`.
 */
int traffic_explain(const struct cli *cli, const struct op *op, json_t *answer, struct error *err);

/* Prints nothing if the only class is that of the answer's own shape. */
void traffic_print(const json_t *answer);
