/* Makes and lifts denials, and keeps the denylist in step with the clock and the policy. */
#pragma once

#include "daemon/dispatch/dispatcher.h"

/* Call it once the stores are open. It may block on the disk. */
void denials_init(struct dispatcher *dispatcher);

/* The denylist, brought up to the present. Each decision, listing and change begins with this. */
struct denylist *denials_now(struct dispatcher *dispatcher);

/* Applies the policy's bans and lifts. Call it after the policy or the overrides have changed. */
void denials_follow_policy(struct dispatcher *dispatcher);

/*
 * A denial from live data in store format 1 has the hash of its override's folder, but no code
 * hash. This adds one, from the installed override, or if `may_block` from the archive's copy.
 */
void denials_link_to_code(struct dispatcher *dispatcher, bool may_block);

/* If any denial has an end time, starts the timer that looks for it. Call it after a change. */
void denials_watch_clock(struct dispatcher *dispatcher);

/* Stores a denial for a failure that has a reason, and archives the override's files. */
struct denial_brief denials_blame(struct dispatcher *dispatcher, const struct denial_target *target,
                                  enum denylist_scope scope, const struct failure *failure);

/* Removes a stored denial, so that its override is tried again. `by` and `note` go in the event. */
void denials_lift(struct dispatcher *dispatcher, const char *id, const char *by, const char *note);
