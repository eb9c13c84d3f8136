/*
 * How a denial's id is made. Its first half is a hash of the denial's group: a variant and a device
 * model, or for a ban, its source and the override. Its second half is a hash of the group and a
 * key, which says what shapes are denied. So the denials of a group are adjacent in the store.
 *
 * Stored denials are found by these ids: to change how they are made is to change the format.
 */
#pragma once

#include "daemon/store/class_text.h"
#include "daemon/store/database.h"

#define DENIAL_GROUP_DIGITS 8

/* `first` and `second` are the two strings that name the group. */
void denial_id_group(const char *first, const char *second, char prefix[DENIAL_GROUP_DIGITS + 1]);
void denial_id_make(const char *first, const char *second, const char *key,
                    char id[STORE_ID_BYTES]);

/* Changes `id` to the next id of its group. This resolves a collision. */
void denial_id_next(char id[STORE_ID_BYTES]);
