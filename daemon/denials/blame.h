/* Which denials a failure earns, and for how long. */
#pragma once

#include "daemon/denials/denylist.h"

#define BLAME_TIMEOUT_LIFE_S 3600
#define BLAME_CLASSES_PER_VARIANT 3

/* Records a failure that has a reason, and gives the denial for it. */
struct verdict blame_record(struct denylist *list, const struct suspect *target,
                            enum denylist_scope scope, const struct failure *failure);
