/* What one denial's record says: whether it is in force, which shapes it is about, and where. */
#pragma once

#include "daemon/children/machine.h"
#include "daemon/denials/clock_reading.h"
#include "daemon/denials/denial_id.h"
#include "daemon/policy/pattern.h"
#include "daemon/policy/policy.h"

#define DENIAL_SOURCE_POLICY "policy"

/* An operator's denial of a pattern, or with no pattern of every shape. Free it with frame_free. */
Ovd__Denial *denial_new_ban(const char *override, const struct op_filter *pattern, const char *note,
                            const char *added_by);

bool denial_is_ban(const Ovd__Denial *denial);

/* Whether a policy may allow what it records. Such a denial binds nothing by itself. */
bool denial_is_waivable(const char *reason);

/* When it ends by the time since this boot. 0 if only the date counts. */
int64_t denial_uptime_end(const Ovd__Denial *denial, const struct moment *now);

/* The date at which it ends, by whichever clock gives it longer. 0 for never. */
int64_t denial_end(const Ovd__Denial *denial, const struct moment *now);

/* False for NULL. */
bool denial_in_force(const Ovd__Denial *denial, const struct moment *now);

/*
 * Its keys, read by name so that they outlive changes to an op's table. ERR_NOT_FOUND for an op, a
 * key or a word that a later release may have. The pattern needs clearing even after a failure.
 */
int denial_pattern(const Ovd__Denial *denial, struct op_filter *pattern, struct error *err);

/* False unless its keys have one value each. Those that it lacks are SHAPE_ANY. */
bool denial_shape(const Ovd__Denial *denial, struct shape *shape);

/* Their keys may be in any order. */
bool denial_same_pattern(const Ovd__Denial *a, const Ovd__Denial *b);

/* The id that follows from its other fields. False if this release cannot tell. */
bool denial_make_id(const Ovd__Denial *denial, char id[DENIAL_ID_BYTES]);

/* What it is for, if that keeps it from applying on this machine. Otherwise NULL. */
const char *denial_why_foreign(const Ovd__Denial *denial, const struct machine *machine);

/* The entry of the policy's `lift` list that removes it, or NULL. Of several, the latest. */
const struct ban *denial_find_lift(const Ovd__Denial *denial, const struct policy *policy);

/* "denial ID of OVERRIDE (REASON), for KEYS". The caller frees it. */
char *denial_describe(const Ovd__Denial *denial);
