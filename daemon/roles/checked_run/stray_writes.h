/* Checks that a kernel changed nothing but its outputs' elements and its workspace. */
#pragma once

#include "daemon/roles/checked_run/guarded_memory.h"

/* Checks the override's last run. Returns 0, or an error with FINDING_STRAY_WRITE. */
int stray_writes_check(struct guarded_memory *guarded);
