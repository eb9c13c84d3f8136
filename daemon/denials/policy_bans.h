/*
 * Mirrors each entry of the policy's `deny` list as a stored denial. Only the policy decides what
 * these bans cover. The stored copies hold their times and hit counts, and let a starting daemon
 * see which bans were added or removed while it was down.
 */
#pragma once

#include "daemon/denials/denylist.h"

/*
 * Adds, updates and removes stored denials to match `policy`, which must stay valid until the next
 * call. The caller applies the policy's lifts.
 */
void policy_bans_sync(struct denylist *list, const struct policy *policy);

/* The entry of the `deny` list that the denial with this id mirrors, or NULL. */
const struct ban *policy_bans_find(const struct denylist *list, const char *id);
