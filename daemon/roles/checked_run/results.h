/*
 * Checks that a kernel's outputs are right. The device first compares them with the reference's.
 * Neither side is exact, so a row that differs is only a suspect. The op's own check against fp64
 * then decides.
 */
#pragma once

#include "daemon/roles/checked_run/guarded_memory.h"

/*
 * Checks the override's last run, and gives the reference's time for the selected slice. A wrong
 * output is an error with FINDING_WRONG_RESULT.
 */
int results_check(const struct guarded_memory *guarded, double *reference_us);
