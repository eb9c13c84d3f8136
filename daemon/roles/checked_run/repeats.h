/*
 * Runs an override again on the same data, to find races: alone, beside the neighbour, with its
 * warps delayed, and behind the slow producer.
 */
#pragma once

#include "daemon/roles/checked_run/guarded_memory.h"

/* One run with nothing else on the device. `turn` chooses what the workspace starts with. */
int repeats_run_alone(const struct guarded_memory *guarded, unsigned turn, double *us);

/* Checks the last run for stray writes, and then for wrong results. */
int repeats_check_last_run(struct guarded_memory *guarded, double *reference_us);

/*
 * Checks that further runs give the bits of the last, which took `alone_us`. There are at most
 * `count` of each kind. If that is 1, the last run counts as the one that is alone.
 */
int repeats_check(struct guarded_memory *guarded, unsigned count, double alone_us);
