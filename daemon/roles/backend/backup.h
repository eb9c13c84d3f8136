/*
 * The outputs that a call updates are copied before its kernel runs, so that a retry can start from
 * what the caller gave. The executor does the copying. The supervisor owns the memory, so that the
 * backup outlives a crash.
 */
#pragma once

#include "daemon/roles/backend/backend.h"

/*
 * Call this just before the launch. It saves the updated outputs in *memory to execution->backup,
 * or copies them back if execution->restore is set.
 */
int backup_save_or_restore(const struct execution *execution, const struct plan_memory *memory,
                           backend_copy *copy, struct error *err);
