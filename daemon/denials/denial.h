/*
 * One denial: its id, whether it is in force, which shapes it covers, and on which machines. A ban
 * is a denial that an operator made, with ovctl or in the policy.
 */
#pragma once

#include "daemon/children/machine.h"
#include "daemon/denials/clock_reading.h"
#include "daemon/policy/pattern.h"
#include "daemon/policy/policy.h"
#include "daemon/store/class_text.h"
#include "daemon/store/database.h"

#define DENIAL_SOURCE_POLICY "policy"
#define DENIAL_SCRIPT_LIMIT_BYTES (40 << 10)

/*
 * How a denial's id is made. Its first half is a hash of the denial's group: a variant and a device
 * model, or for a ban, its source and the override. Its second half is a hash of the group and a
 * key, which says what shapes are denied. So the denials of a group are adjacent in the store.
 *
 * Stored denials are found by these ids: to change how they are made is to change the format.
 */
#define DENIAL_GROUP_DIGITS 8

/* `first` and `second` are the two strings that name the group. */
void denial_id_group(const char *first, const char *second, char prefix[DENIAL_GROUP_DIGITS + 1]);
void denial_id_make(const char *first, const char *second, const char *key,
                    char id[STORE_ID_BYTES]);

/* Changes `id` to the next id of its group. This resolves a collision. */
void denial_id_next(char id[STORE_ID_BYTES]);

/* The variant of a guard. It hashes the user, so that no verdict can apply to another. */
void denial_guard_variant(const char *name, const Ovd__GuardOwner *owner,
                          char variant[DIGEST_TEXT_BYTES]);

/* A `pattern` with no keys bans every shape. The caller frees the ban with frame_free. */
Ovd__Denial *denial_new_ban(const char *override, const struct op_filter *pattern, const char *note,
                            const char *added_by);

bool denial_is_ban(const Ovd__Denial *denial);

/* Whether a client reported it of a guard, or it is a ban that names a guard as its op. */
bool denial_is_of_guard(const Ovd__Denial *denial);

/*
 * Whether a policy setting can allow what `reason` describes, as `allow_slower` does. Such a denial
 * is only a record: the current policy decides whether the override serves.
 */
bool denial_is_waivable(const char *reason);

/* The uptime at which the denial ends. 0 if it has none for this boot, so only the date counts. */
int64_t denial_uptime_end(const Ovd__Denial *denial, const struct clock_reading *now);

/* The date at which the denial ends, by whichever clock ends it later. 0 if it never does. */
int64_t denial_end(const Ovd__Denial *denial, const struct clock_reading *now);

/* Returns false if `denial` is NULL. */
bool denial_in_force(const Ovd__Denial *denial, const struct clock_reading *now);

/*
 * Parses the denial's keys into *pattern. They are looked up by name, so they survive changes to an
 * op's table. Returns ERR_NOT_FOUND for an op, key or word that this release lacks. The caller
 * clears the pattern with matcher_clear_filter, even after a failure.
 */
int denial_pattern(const Ovd__Denial *denial, struct op_filter *pattern, struct error *err);

/*
 * Converts the denial's keys to a shape, with SHAPE_ANY for those that it lacks. Returns false if a
 * key is unknown or has more than one value.
 */
bool denial_shape(const Ovd__Denial *denial, struct shape *shape);

/* Whether two denials have the same keys and values. The order of the keys does not matter. */
bool denial_same_pattern(const Ovd__Denial *a, const Ovd__Denial *b);

/*
 * Computes the id from the denial's other fields. Returns false if this release cannot parse its
 * keys, or if a class's denial does not give a whole shape.
 */
bool denial_make_id(const Ovd__Denial *denial, char id[STORE_ID_BYTES]);

/* Why the denial cannot apply on this machine, such as "another compiler". NULL if it can. */
const char *denial_why_foreign(const Ovd__Denial *denial, const struct machine *machine);

/* The policy's `lift` entry that removes the denial, or NULL. The latest `before` wins. */
const struct ban *denial_find_lift(const Ovd__Denial *denial, const struct policy *policy);

/* "denial ID of OVERRIDE (REASON), for KEYS". The caller frees it. */
char *denial_describe(const Ovd__Denial *denial);
