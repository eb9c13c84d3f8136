/*
 * A guard is a kernel that a client has and the daemon never sees. Its name is both its op and its
 * override. Its struct op is made when the name is first met, and lasts as long as the process, so
 * equal names give equal pointers. It has attributes, but no operands or kernels, and is not in
 * op_table. Any thread may call these functions.
 */
#pragma once

#include <sys/types.h>

#include "kernels/contract/op.h"

#define GUARD_NAME_BYTES 64

/* How many names one user's requests may add to the process. */
#define GUARD_MAX_NAMES_PER_USER 4096

/* The attributes of every guard, in the order of a shape's values. */
enum { GUARD_M, GUARD_N, GUARD_DTYPE, GUARD_GRAD, GUARD_ARGS, GUARD_ATTR_COUNT };

/* Stands for all guards, where the name does not matter. Its own name is not a valid one. */
extern const struct op guard_op_any;

bool op_is_guard(const struct op *op);

/* ERR_INVALID unless a guard may have this name. */
int guard_op_check_name(const char *name, struct error *err);

/*
 * For a name from the policy, the store or an operator, which have limits of their own. A valid
 * name is never refused. Case matters.
 */
int guard_op_find(const char *name, const struct op **op, struct error *err);

/* For a name from a client. ERR_LIMIT if it is new, and this user has added too many. */
int guard_op_find_for_user(const char *name, uid_t user, const struct op **op, struct error *err);

/* op_find, or else guard_op_find. ERR_NOT_FOUND if the name can be neither's. */
int guard_op_find_or_native(const char *name, const struct op **op, struct error *err);
