/*
 * An id is two hashes: one of a family, then one of the family and a member. A family is a variant
 * on a model of device, or an operator's denials of an override, so each is one range of the store.
 * Stored denials are found by these ids: to change how they are made is to change the format.
 */
#pragma once

#include "daemon/store/database.h"
#include "kernels/contract/shape.h"

#define DENIAL_GROUP_DIGITS 8

/* `first` and `second` name the family. */
void denial_id_group(const char *first, const char *second, char prefix[DENIAL_GROUP_DIGITS + 1]);
void denial_id_make(const char *first, const char *second, const char *key,
                    char id[DENIAL_ID_BYTES]);

/* Steps to the next id of the same family. */
void denial_id_next(char id[DENIAL_ID_BYTES]);

/* A shape's class as a member. Returns `out`. */
char *denial_id_class(const struct shape *shape, char out[SHAPE_TEXT_BYTES]);
