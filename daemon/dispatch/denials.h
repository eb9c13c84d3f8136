/* The dispatcher's denials: keeping them in step with the clock and the policy, and making them. */
#pragma once

#include "daemon/dispatch/dispatcher.h"

/* Once the stores are open. Blocks. */
void denials_init(struct dispatcher *dispatcher);

/* The denylist, as of now. Each decision, listing and change begins with this. */
struct denylist *denials_now(struct dispatcher *dispatcher);

/* After the policy or the overrides have changed. */
void denials_follow_policy(struct dispatcher *dispatcher);

/* Gives imported live denials of format 1 the code hash of their override, if it is installed. */
void denials_link_to_code(struct dispatcher *dispatcher);

/* What a denial is for, if that keeps it from applying to this daemon. Otherwise NULL. */
const char *denials_why_foreign(struct dispatcher *dispatcher, const Ovd__Denial *denial);

/* Denies for a failure that has a reason. */
struct verdict denials_blame(struct dispatcher *dispatcher, const struct suspect *suspect,
                             enum denylist_scope scope, const struct failure *failure);

/* Removes a stored denial, so that its override is tried again. `by` and `note` are for the event.
 */
void denials_lift(struct dispatcher *dispatcher, const char *id, const char *by, const char *note);
