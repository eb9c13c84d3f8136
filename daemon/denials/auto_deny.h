/* Automatic denials: turns an override's failure into denials, and decides how long they last. */
#pragma once

#include "daemon/denials/denylist.h"

/* A first timeout may be due to a busy machine, so it is denied only for this long. */
#define BLAME_TIMEOUT_LIFE_S 3600

/* A variant that has been denied for this many shape classes is denied for all of them. */
#define BLAME_CLASSES_PER_VARIANT 3

/* Stores a denial for `failure`, whose reason must not be NULL, and returns its brief. */
struct verdict blame_record(struct denylist *list, const struct suspect *target,
                            enum denylist_scope scope, const struct failure *failure);
