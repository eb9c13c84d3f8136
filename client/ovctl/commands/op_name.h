/* The name of an op or a guard, as given on the command line. A mistake in it is ERR_USAGE. */
#pragma once

#include "client/ovctl/cli.h"
#include "kernels/contract/guard_name.h"

/* For a command that makes a call, which only a guard's own job can do. */
int op_name_find_native(const char *text, const struct op **op, struct error *err);

/*
 * Like guard_name_find_op, but a guard that the daemon has met is found whatever its name
 * resembles. Sets *is_new for a guard that the daemon is not known to have met.
 */
int op_name_find(const struct cli *cli, const char *text, const struct op **op, bool *is_new,
                 struct error *err);

#define OP_NAME_BYTES (sizeof GUARD_NAME_PREFIX + GUARD_NAME_BYTES)

/* The name in a form that the daemon cannot take for a typo. Returns `out`. */
char *op_name_format(const struct op *op, char out[OP_NAME_BYTES]);

/* Says that the name is taken as that of a guard which the daemon has not met. */
void op_name_warn(const struct op *guard);
