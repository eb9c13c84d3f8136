/* Maps the names of users and devices to numbers, so that a value_set can match them. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

/*
 * Converts a uid or a user's name to a number. A name that this machine lacks gets a hash, for
 * which names_is_uid is false. May block.
 */
int names_user(const char *text, int64_t *user, struct error *err);
bool names_is_uid(int64_t user);

/* Returns the number if `text` is one, and otherwise a hash of it that ignores case. */
int64_t names_device(const char *text);

/* Rejects a partial UUID. CUDA accepts those, but in a policy one would silently match nothing. */
int names_check_device(const char *text, struct error *err);
