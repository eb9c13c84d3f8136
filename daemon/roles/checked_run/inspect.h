/* Checks of the override's last run on a rig. Each returns what rig_find did, or 0. */
#pragma once

#include "daemon/roles/checked_run/guarded_memory.h"

/* That it changed nothing but its outputs' elements and its workspace. */
int inspect_strays(struct rig *rig);

/* That its outputs are right. Runs the reference, and gives its time for the slice. */
int inspect_results(const struct rig *rig, double *reference_us);
