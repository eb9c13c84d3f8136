/*
 * Keeps a stored denial for each entry of the policy's `deny` list. The policy alone says what they
 * cover. The store has their times and hits, and shows what changed while no daemon ran.
 */
#pragma once

#include "daemon/denials/denylist.h"

/* The policy must last until the next call. Its lifts are the caller's to apply. */
void policy_bans_follow(struct denylist *list, const struct policy *policy);

/* The entry that a denial stands for, or NULL. */
const struct ban *policy_bans_find(const struct denylist *list, const char *id);
