/*
 * Guards' names as people write them, in policies and on command lines. A guard need not have been
 * met, so any name could be one's. These functions keep typos of other names from passing as such.
 */
#pragma once

#include "kernels/contract/guard_op.h"

/* Before a name, this says that it is a guard's, whatever it resembles. */
#define GUARD_NAME_PREFIX "guard/"

/* The name that follows GUARD_NAME_PREFIX. NULL if `text` does not begin with that. */
const char *guard_name_explicit(const char *text);

/* `text` without any GUARD_NAME_PREFIX. */
const char *guard_name_bare(const char *text);

/* Whether `text` has GUARD_NAME_PREFIX or a dot, which no native op's name has. */
bool guard_name_is_deliberate(const char *text);

/* Whether two names are a slip or two apart, ignoring case, '_' and '-'. */
bool guard_name_is_near(const char *name, const char *other);

/* Whether the name is near that of an op in op_table, or is one with a dot and more after it. */
bool guard_name_resembles_op(const char *name);

/* Adds to *err, which refuses `name`, how to write a guard of that name. Returns err->code. */
int guard_name_suggest(const char *name, struct error *err);

/* Finds a native op or a guard. A name that only resembles a native op's is ERR_NOT_FOUND. */
int guard_name_find_op(const char *text, const struct op **op, struct error *err);
