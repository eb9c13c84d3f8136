/* Makes and lifts denials, and keeps the denylist in step with the clock and the policy. */
#pragma once

#include "daemon/dispatch/dispatcher.h"

/* Call it once the stores are open. It may block on the disk. */
void denials_init(struct dispatcher *dispatcher);

/* The denylist, brought up to the present. Each decision, listing and change begins with this. */
struct denylist *denials_now(struct dispatcher *dispatcher);

/* Applies the policy's bans and lifts. Call it after the policy or the overrides have changed. */
void denials_follow_policy(struct dispatcher *dispatcher);

/* Gives imported live denials of format 1 the code hash of their override, if it is installed. */
void denials_link_to_code(struct dispatcher *dispatcher);

/* If any denial has an end time, starts the timer that looks for it. Call it after a change. */
void denials_watch_clock(struct dispatcher *dispatcher);

/* Stores a denial for a failure that has a reason, and archives the override's files. */
struct denial_brief denials_blame(struct dispatcher *dispatcher, const struct denial_target *target,
                                  enum denylist_scope scope, const struct failure *failure);

/* Removes a stored denial, so that its override is tried again. `by` and `note` go in the event. */
void denials_lift(struct dispatcher *dispatcher, const char *id, const char *by, const char *note);
