/* Users and devices as numbers, so that a condition on either is a set of values like any other. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

/* A uid, or the name of a user. One that this machine lacks gets a number that is no uid. Blocks.
 */
int names_user(const char *text, int64_t *user, struct error *err);
bool names_is_uid(int64_t user);

/* A device's number, or a hash of its name or its model, in any case. */
int64_t names_device(const char *text);

/* CUDA takes the start of a UUID, which here would match nothing. */
int names_check_device(const char *text, struct error *err);
