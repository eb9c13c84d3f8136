/*
 * Outputs that a call updates are copied before its kernel runs, so that a retry can start from
 * what the caller gave. The executor copies, and the memory is the supervisor's: see vault.h.
 */
#pragma once

#include "daemon/children/executor/backup_size.h"
#include "daemon/roles/backend/backend.h"

/* Just before the launch: saves the outputs in *memory, or on a retry puts them back. */
int backup_exchange(const struct execution *execution, const struct plan_memory *memory,
                    executor_copy *copy, struct error *err);
