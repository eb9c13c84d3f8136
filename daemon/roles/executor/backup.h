/*
 * Outputs that a call updates are copied before its kernel runs, so that a retry can start from
 * what the caller gave. The executor copies, and the memory is the supervisor's: see vault.h.
 */
#pragma once

#include "daemon/roles/executor/backend.h"

/* The room that a checked problem needs. 0 if it updates nothing. */
uint64_t backup_bytes(const struct op *op, const struct ovd_problem *problem);

/* The same for one operand. The copies lie one after another, in the order of the operands. */
uint64_t backup_operand_bytes(const struct op *op, const struct ovd_problem *problem, int index);

/* Just before the launch: saves the outputs in *memory, or on a retry puts them back. */
int backup_exchange(const struct execution *execution, const struct plan_memory *memory,
                    executor_copy *copy, struct error *err);
