/* Automatic denials: turns an override's failure into denials, and decides how long they last. */
#pragma once

#include "daemon/denials/denylist.h"

/* A first timeout may be due to a busy machine, so it is denied only for this long. */
#define AUTO_DENY_TIMEOUT_DURATION_S 3600

/* A variant that has been denied for this many shape classes is denied for all of them. */
#define AUTO_DENY_CLASSES_PER_VARIANT 3

/* Stores a denial for `failure`, whose reason must not be NULL, and returns its brief. */
struct denial_brief auto_deny_record(struct denylist *list, const struct denial_target *target,
                                     enum denylist_scope scope, const struct failure *failure);
